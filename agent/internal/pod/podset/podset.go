// Package podset merges the sources of pods, admits pods in the order of their
// arrival, and gives each a worker. In the kubelet this is the pod manager, and
// the part of syncLoop that handles additions, updates and removals.
//
// # Guarantees
//
// A pod that was on the node before the agent started is adopted, and never
// admitted again. A pod that no source has is removed, but only once the source
// that it came from has reported: a silent API server stops nothing. A static
// pod starts only after the one that it replaces has stopped.
//
// # Concurrency
//
// The goroutine of [Set.Run] owns the state. All other methods send it a message
// or read a copy that it keeps up under Set.mu, and only Sync and Leftovers block.
package podset

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	criapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/klog/v2"

	"deckhand/agent/internal/pod/mailbox"
	"deckhand/agent/internal/pod/timelines"
	"deckhand/agent/internal/pod/worker"
	"deckhand/agent/internal/podstate"
	"deckhand/agent/internal/runtime/cri"
	"deckhand/cm"
)

const (
	// backlogLimit is how long a message may be queued before the agent is unhealthy.
	backlogLimit = time.Minute
	// admissionRecheck is how often a waiting pod is looked at even if nothing
	// happens, since the wait for a terminating pod has a time limit.
	admissionRecheck = time.Second
)

// Options configure a [Set].
type Options struct {
	Workers *worker.Dependencies
	// Sources are those that will report pods.
	Sources []podstate.Source
	// LeaveCluster lets a set with no API source remove the pods of a cluster.
	LeaveCluster bool
	// Runtime is asked about static pods that a kubelet started.
	Runtime criapi.RuntimeServiceClient
	Lister  interface {
		List(context.Context) ([]cri.Found, error)
	}
	Resources Resources
	Node      interface {
		// Current answers from the cache, and Refresh asks the API server.
		Current() *v1.Node
		Refresh(context.Context) *v1.Node
	}
	Mirrors interface {
		SetStatic(map[types.NamespacedName]bool)
		MirrorUID(*v1.Pod) types.UID
	}
	// Timelines, if set, has those that an earlier agent stored.
	Timelines *timelines.Store
	// AdmitHandlers may each reject a new pod, for a reason that waiting does not mend.
	AdmitHandlers []func(*v1.Pod) *cm.Rejection
	// SourcesReady is called once, when every pod on the node has a worker.
	SourcesReady func()
	// OnDecision, if set, is called once for each pod that is admitted, or rejected in the queue.
	OnDecision func(pod *v1.Pod, rejection *cm.Rejection, took time.Duration)
	// OnRemoved, if set, is called for each pod of which nothing is left.
	OnRemoved func(*podstate.Snapshot)
}

// Resources is the container manager, as admission uses it.
type Resources interface {
	Allocatable() v1.ResourceList
	// Admit reserves all of a pod's resources, or returns a [cm.Rejection] and reserves none.
	Admit(*v1.Pod, *v1.Node) error
	// Fit is like Admit, but reserves nothing, and counts the given pods as gone.
	Fit(*v1.Pod, *v1.Node, ...types.UID) ([]cm.Assignment, error)
	// Exclusive names the resources of which a new pod gets a part to itself.
	Exclusive(*v1.Pod) sets.Set[v1.ResourceName]
	// Adopt accounts for a pod that was admitted before the agent started.
	Adopt(*v1.Pod, []cm.Container)
	// Victims returns the pods to preempt so that a critical pod fits.
	Victims(*v1.Pod, *v1.Node) []*v1.Pod
	// PodsOnNode returns the pods that have an allocation or a cgroup.
	PodsOnNode() []types.UID
}

// A Set is all the pods of a node.
type Set struct {
	Options
	inbox      *mailbox.Mailbox[*state]
	discovered chan struct{}

	// mu guards what Run copies out of its state for other goroutines.
	mu              sync.Mutex
	members         map[types.UID]member
	recentlyRemoved []*podstate.Snapshot // oldest first
	ready           bool
	unclaimed       []string
}

// state belongs to the goroutine of [Set.Run], so it needs no lock.
type state struct {
	*Set
	ctx      context.Context // It is Run's, and state lives no longer than Run.
	children sync.WaitGroup

	entries map[types.UID]*entry
	// leftovers are on the node, but no source has claimed them yet.
	leftovers map[types.UID]*leftover
	// reported has an entry for each source that has reported.
	reported map[podstate.Source]*reportGaps

	// admissionQueue has the pods that await admission, in order of arrival.
	admissionQueue []*entry
	// rejected has the pods that were rejected on a node with no cluster, oldest first.
	rejected  []*entry
	retriedAt time.Time

	// kubeletUIDs has, by manifest hash, the UID under which a kubelet started a static pod.
	kubeletUIDs map[string]types.UID
	// staticNames are those that Options.Mirrors was last given.
	staticNames map[types.NamespacedName]bool
	// staticNamesCurrent is false once they may be out of date.
	staticNamesCurrent bool
}

// New returns an empty set.
func New(options Options) *Set {
	return &Set{Options: options, inbox: mailbox.New[*state](), discovered: make(chan struct{}), members: map[types.UID]member{}}
}

// Standalone reports whether there is no cluster, so that every pod is static.
func (s *Set) Standalone() bool { return !slices.Contains(s.Sources, podstate.FromAPI) }

// Run finds the pods that the node has, and then runs pods until ctx ends. It
// returns after the workers have.
func (s *Set) Run(ctx context.Context) error {
	st, err := discover(ctx, s)
	if err != nil {
		return err
	}
	defer st.children.Wait()
	if s.Timelines != nil {
		s.Timelines.Load(klog.FromContext(ctx), func(uid types.UID) bool { return st.leftovers[uid] != nil })
		st.children.Go(func() { s.Timelines.Run(ctx, s.AllSnapshots) })
	}
	close(s.discovered)
	for {
		s.inbox.Deliver(st)
		st.removeOrphans()
		st.syncMirrors()
		st.announceIfReady()
		st.admitQueued()
		wait := st.retryRejected()
		if len(st.admissionQueue) > 0 {
			wait = admissionRecheck
		}
		var recheck <-chan time.Time
		if wait > 0 {
			recheck = time.After(wait)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-s.inbox.Arrived():
		case <-recheck:
		}
	}
}

// Discovered is closed once the set has listed the runtime.
func (s *Set) Discovered() <-chan struct{} { return s.discovered }

// Wake has a pod's worker read its state from the runtime.
func (s *Set) Wake(uid types.UID) {
	if w := s.worker(uid); w != nil {
		w.Observe()
	}
}

// Found takes a pod that a relist of the runtime showed to have changed.
func (s *Set) Found(found cri.Found) {
	if w := s.worker(found.UID); w != nil {
		w.Observe()
	} else {
		s.inbox.Send(func(st *state) { st.foundInRuntime(found) })
	}
}

// Resync says that something which a pod depends on has changed.
func (s *Set) Resync(uid types.UID) {
	if w := s.worker(uid); w != nil {
		w.Resync()
	}
}

// ResyncAll says that the node or the runtime has changed.
func (s *Set) ResyncAll() {
	for _, m := range s.allMembers() {
		m.Resync()
	}
}

// Terminate stops a pod for good. Its snapshot reaches [podstate.Stopped] once it has stopped.
func (s *Set) Terminate(uid types.UID, termination podstate.Termination) {
	if w := s.worker(uid); w != nil {
		w.Terminate(termination)
	}
}

// CollectContainers has exited containers of a pod removed, with their logs.
func (s *Set) CollectContainers(uid types.UID, ids []string) {
	if w := s.worker(uid); w != nil {
		w.CollectContainers(ids)
	}
}

// Check is the syncloop health check. It fails if the set or a worker has left a
// message unread for too long. An idle set is healthy.
func (s *Set) Check() error {
	if s.inbox.Backlog() > backlogLimit {
		return fmt.Errorf("changes to pods have been queued for more than %s", backlogLimit)
	}
	for _, m := range s.allMembers() {
		if m.Backlog() > backlogLimit {
			return fmt.Errorf("work for pod %s has been queued for more than %s", nameOf(m.Snapshot().Pod), backlogLimit)
		}
	}
	return nil
}

func nameOf(pod *v1.Pod) types.NamespacedName {
	return types.NamespacedName{Namespace: pod.Namespace, Name: pod.Name}
}
