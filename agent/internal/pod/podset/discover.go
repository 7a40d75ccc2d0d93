package podset

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/klog/v2"

	"deckhand/agent/internal/kubeletstate"
	"deckhand/agent/internal/podstate"
	"deckhand/agent/internal/runtime/cri"
	"deckhand/cm"
	"deckhand/internal/sleep"
)

// discoveryTimeout bounds how long the agent's start waits for the runtime's details of its pods.
const discoveryTimeout = 5 * time.Second

// A leftover is a pod of which the node holds something, and that has no worker
// yet. A source claims it, and it is adopted; or none does, and it is an orphan.
type leftover struct {
	uid             types.UID
	name            types.NamespacedName // empty if only a folder or a cgroup is left
	checkpoint      podstate.Checkpoint
	containerHashes map[string]string // by container name
	instances       []podstate.Instance
	// fromKubelet is set for a static pod that a kubelet started, and no agent has adopted.
	fromKubelet *kubeletstate.StaticPod
	hasFolder   bool
	// admitted means that it has a checkpoint or a sandbox. A folder or a cgroup
	// alone is no proof: it could be left from an earlier pod with the same UID.
	admitted bool
	// rebooted means that its checkpoint is from an earlier boot.
	rebooted bool
	// revived means that its checkpoint's termination has been taken back, and the file still has it.
	revived bool
}

// discover finds the pods that checkpoints, the container manager, folders and
// the runtime know of, and returns the set's first state.
func discover(ctx context.Context, s *Set) (*state, error) {
	st := &state{
		Set: s, ctx: ctx, entries: map[types.UID]*entry{}, leftovers: map[types.UID]*leftover{},
		reported: map[podstate.Source]*reportGaps{}, kubeletUIDs: map[string]types.UID{},
	}
	if err := st.discoverCheckpoints(); err != nil {
		return nil, err
	}
	for _, uid := range s.Resources.PodsOnNode() {
		st.ensureLeftover(uid)
	}
	if err := st.discoverFolders(); err != nil {
		return nil, err
	}
	all, err := s.listRuntime(ctx)
	if err != nil {
		return st, nil //nolint:nilerr // The agent is exiting.
	}
	for _, found := range all {
		st.foundInRuntime(found)
	}
	st.observeLeftovers()
	return st, nil
}

func (st *state) discoverCheckpoints() error {
	entries, err := st.Workers.Checkpoints.LoadAll(klog.FromContext(st.ctx))
	if err != nil {
		return err
	}
	for uid, stored := range entries {
		st.leftovers[uid] = &leftover{
			uid: uid, name: types.NamespacedName{Namespace: stored.Namespace, Name: stored.Name},
			checkpoint: stored.Checkpoint, admitted: true, rebooted: stored.Rebooted, revived: stored.WasRevived,
		}
	}
	for _, uid := range st.Workers.Checkpoints.Damaged() {
		if plausibleUID(string(uid)) {
			st.ensureLeftover(uid)
		}
	}
	return nil
}

func (st *state) discoverFolders() error {
	podDirs, podsErr := os.ReadDir(st.Workers.PodsDir)
	logDirs, logsErr := os.ReadDir(st.Workers.LogsDir)
	for _, dir := range podDirs {
		if dir.IsDir() && plausibleUID(dir.Name()) {
			st.ensureLeftover(types.UID(dir.Name())).hasFolder = true
		}
	}
	for _, dir := range logDirs { // Each is named NAMESPACE_NAME_UID.
		if parts := strings.Split(dir.Name(), "_"); dir.IsDir() && len(parts) == 3 && plausibleUID(parts[2]) {
			left := st.ensureLeftover(types.UID(parts[2]))
			left.name = cmp.Or(left.name, types.NamespacedName{Namespace: parts[0], Name: parts[1]})
		}
	}
	return errors.Join(podsErr, logsErr)
}

// listRuntime tries until the runtime answers. It fails only when ctx ends.
func (s *Set) listRuntime(ctx context.Context) ([]cri.Found, error) {
	for {
		all, err := s.Lister.List(ctx)
		if err == nil {
			return all, nil
		}
		klog.FromContext(ctx).Error(err, "Cannot list the container runtime; trying again")
		if !sleep.For(ctx, time.Second) {
			return nil, ctx.Err()
		}
	}
}

// observeLeftovers reads each leftover's containers, which adoption needs.
func (st *state) observeLeftovers() {
	ctx, cancel := context.WithTimeout(st.ctx, discoveryTimeout)
	defer cancel()
	var group errgroup.Group
	group.SetLimit(8)
	for uid, left := range st.leftovers {
		group.Go(func() error {
			observed, err := st.Workers.Observer.Observe(ctx, uid, false)
			left.instances = observed.Instances
			if was := left.checkpoint.Origin; was.Static() && was.Hash == "" {
				left.fromKubelet = kubeletstate.InspectStaticPod(ctx, st.Runtime, observed, filepath.Join(st.Workers.PodsDir, string(uid)))
			}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		klog.FromContext(ctx).Error(err, "Cannot read every pod's state from the runtime; their workers will")
	}
}

// plausibleUID reports whether text could be a pod's UID. A leftover's folders
// are removed, so text that could name some other path must never become one.
func plausibleUID(text string) bool {
	return len(validation.IsDNS1123Label(strings.ToLower(text))) == 0
}

// ensureLeftover returns the leftover with that UID, and adds one if there is none.
func (st *state) ensureLeftover(uid types.UID) *leftover {
	if st.leftovers[uid] == nil {
		st.leftovers[uid] = &leftover{uid: uid}
	}
	return st.leftovers[uid]
}

// foundInRuntime takes a pod that a list of the runtime showed.
func (st *state) foundInRuntime(found cri.Found) {
	if e := st.entries[found.UID]; e != nil {
		e.Observe()
		return
	}
	if !plausibleUID(string(found.UID)) || strings.Contains(found.Namespace+found.Name, "/") {
		return
	}
	left := st.ensureLeftover(found.UID)
	left.admitted = true
	left.name = cmp.Or(types.NamespacedName{Namespace: found.Namespace, Name: found.Name}, left.name)
	left.checkpoint.Origin = cmp.Or(left.checkpoint.Origin, found.Origin)
	if left.containerHashes == nil {
		left.containerHashes = found.Hashes
	}
	st.staticNamesCurrent = false
}

// registerAdopted gives an adopted pod to the container manager, the object
// cache and the volume manager. That must precede SourcesReady, after which they
// clean up whatever belongs to no pod. left may be nil.
func (st *state) registerAdopted(pod *v1.Pod, left *leftover) {
	var alive []cm.Container
	if left != nil {
		for _, instance := range left.instances {
			if instance.Alive() {
				alive = append(alive, cm.Container{Name: instance.Name, ID: instance.ID, Annotations: instance.Annotations, Resources: instance.Resources})
			}
		}
	}
	st.Resources.Adopt(pod, alive)
	st.Workers.Objects.RegisterPod(pod)
	st.Workers.Resources.UpdatePod(pod)
	st.Workers.Volumes.SetPod(st.Workers.Resources.AllocatedPod(pod))
}
