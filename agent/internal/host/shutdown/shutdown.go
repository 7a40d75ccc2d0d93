// Package shutdown delays the machine's shutdown until its pods have stopped,
// those of the lowest priority first. It is the kubelet's graceful node shutdown.
//
// [Manager.Run] holds an inhibitor lock of systemd-logind, and releases it once
// the pods have stopped or their grace periods are over. Run owns the connection
// and the lock. During a shutdown, one more goroutine stops the pods. Admit,
// Unready and the metrics read atomic values, and may be called at any time.
package shutdown

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/klog/v2"

	"deckhand/agent/internal/config"
	"deckhand/agent/internal/podstate"
	"deckhand/cm"
	"deckhand/internal/backoff"
	"deckhand/internal/sleep"
)

const (
	criticalPriority = 2_000_000_000
	rejectionReason  = "NodeShutdown"
	// cleanUpTimeout follows each group's period. In it the pods that took all of
	// the period are killed and unmounted and, after the last group, reported.
	cleanUpTimeout = 3 * time.Second
	pollPeriod     = 100 * time.Millisecond
)

// A Session is a connection to whatever announces shutdowns.
type Session interface {
	// Inhibit delays any shutdown until release is called.
	Inhibit() (release func(), err error)
	// Next waits for an announcement: true for a shutdown, false for its cancellation.
	Next(context.Context) (shuttingDown bool, err error)
	Close()
}

// Options configure a [Manager].
type Options struct {
	Config *config.Config
	// Connect arranges that a shutdown can be delayed for so long.
	Connect func(ctx context.Context, delay time.Duration) (Session, error)
	Pods    interface {
		AllSnapshots() []*podstate.Snapshot
		Terminate(types.UID, podstate.Termination)
		Recreate(types.UID)
	}
	Events interface {
		Event(about runtime.Object, eventType, reason, message string)
	}
	Changed         func()     // is called when the result of [Manager.Unready] has changed
	PendingStatuses func() int // counts the statuses that the API server has yet to get
	// Mounted reports whether a driver may still have to unmount or unstage a volume of these
	// pods. With no pods, it reports whether any volume has yet to be unstaged.
	Mounted func([]types.UID) bool
	// RecordPath is where the times of the last shutdown are kept, for the boot after it.
	RecordPath, BootID string
}

// A group is the pods from one priority up to the next group's.
type group struct {
	priority int32
	period   time.Duration
}

// A Manager sees one node through its shutdown.
type Manager struct {
	Options
	groups       []group // by priority; none if shutdowns are not delayed
	shuttingDown atomic.Bool
	terminated   map[types.UID]bool // belongs to stopPods while that runs
	last         atomic.Pointer[times]
}

// New returns a manager that holds no inhibitor lock yet.
func New(options Options) *Manager {
	m := &Manager{Options: options, terminated: map[types.UID]bool{}}
	cfg := options.Config
	if total, critical := cfg.ShutdownGracePeriod.Duration, cfg.ShutdownGracePeriodCriticalPods.Duration; total > 0 {
		m.groups = []group{{0, total - critical}, {criticalPriority, critical}}
	}
	if cfg.Gate("GracefulNodeShutdownBasedOnPodPriority") {
		for _, given := range cfg.ShutdownGracePeriodByPodPriority {
			m.groups = append(m.groups, group{given.Priority, podstate.Seconds(given.ShutdownGracePeriodSeconds)})
		}
	}
	slices.SortFunc(m.groups, func(a, b group) int { return cmp.Compare(a.priority, b.priority) })
	if !cfg.Gate("GracefulNodeShutdown") {
		m.groups = nil
	}
	return m
}

// Unready returns an error while the node shuts down.
func (m *Manager) Unready() error {
	if m.shuttingDown.Load() {
		return errors.New("node is shutting down")
	}
	return nil
}

// Admit refuses every new pod while the node shuts down.
func (m *Manager) Admit(*v1.Pod) *cm.Rejection {
	if m.shuttingDown.Load() {
		return &cm.Rejection{Reason: rejectionReason, Message: "the node is shutting down"}
	}
	return nil
}

// Run delays shutdowns until ctx ends. It connects again whenever it must.
func (m *Manager) Run(ctx context.Context) {
	var total time.Duration
	for _, g := range m.groups {
		total += g.period
	}
	if total == 0 {
		return
	}
	s := &runState{Manager: m}
	defer s.halt()
	retry := backoff.Exponential{Initial: time.Second, Max: 5 * time.Minute}
	for {
		session, err := m.Connect(ctx, total+time.Duration(len(m.groups))*cleanUpTimeout)
		if err == nil {
			began := time.Now()
			err = s.follow(ctx, session)
			if time.Since(began) > time.Minute {
				retry.Reset()
			}
			session.Close()
		}
		if ctx.Err() != nil {
			return
		}
		delay := retry.Next()
		klog.FromContext(ctx).Error(err, "Cannot delay a shutdown; that needs systemd-logind and D-Bus", "retryIn", delay)
		if !sleep.For(ctx, delay) {
			return
		}
	}
}

// runState belongs to [Manager.Run]. It outlasts a session, since the bus is
// itself stopped in a shutdown.
type runState struct {
	*Manager
	release  func() // nil unless a lock is held and no shutdown has taken it over
	cancel   func() // nil unless a shutdown is under way
	stopping sync.WaitGroup
}

// follow keeps the inhibitor lock, and acts on a session's announcements until it fails.
func (r *runState) follow(ctx context.Context, session Session) (err error) {
	defer r.unlock()
	for {
		if r.release == nil && r.cancel == nil {
			// This fails once a shutdown has begun, which Next then tells.
			r.release, err = session.Inhibit()
			if err != nil {
				klog.FromContext(ctx).Error(err, "Cannot take the lock that delays a shutdown")
			}
		}
		waiting, stop := ctx, func() {}
		if r.release == nil && r.cancel == nil {
			waiting, stop = context.WithTimeout(ctx, 10*time.Second)
		}
		shuttingDown, err := session.Next(waiting)
		stop()
		switch {
		case err != nil:
			return err
		case shuttingDown && r.cancel == nil:
			r.begin(ctx)
		case !shuttingDown && r.cancel != nil:
			r.resume()
		}
	}
}

func (r *runState) unlock() {
	if r.release != nil {
		r.release()
		r.release = nil
	}
}

// begin starts to stop the pods. The goroutine that does so takes over the inhibitor lock.
func (r *runState) begin(ctx context.Context) {
	r.announce(true, "The node is shutting down, so its pods are stopped")
	release := r.release
	r.release = nil
	ctx, r.cancel = context.WithCancel(ctx)
	r.stopping.Go(func() {
		began := time.Now()
		var saving sync.WaitGroup // A busy disk must not use up the pods' time.
		saving.Go(func() { r.saveTimes(ctx, times{Start: began}) })
		r.stopPods(ctx)
		saving.Wait()
		if ctx.Err() == nil {
			r.saveTimes(ctx, times{Start: began, End: time.Now()})
		}
		if release != nil {
			release()
		}
	})
}

// halt cancels the stopping of pods, and waits for its goroutine.
func (r *runState) halt() {
	if r.cancel != nil {
		r.cancel()
		r.cancel = nil
	}
	r.stopping.Wait()
}

// resume starts the static pods again after a cancelled shutdown. Controllers replace the others.
func (r *runState) resume() {
	r.halt()
	r.announce(false, "The shutdown was cancelled")
	for _, s := range r.Pods.AllSnapshots() {
		if end := s.Checkpoint.Termination; s.Checkpoint.Origin.Static() && (r.terminated[s.Pod.UID] || end != nil && end.Reason == rejectionReason) {
			r.Pods.Recreate(s.Pod.UID)
		}
	}
	clear(r.terminated)
}

func (m *Manager) announce(shuttingDown bool, message string) {
	m.shuttingDown.Store(shuttingDown)
	m.Changed()
	m.Events.Event(&v1.Node{ObjectMeta: metav1.ObjectMeta{Name: m.Config.NodeName}}, v1.EventTypeNormal, "NodeShutdown", message)
}

// stopPods gives each group its period, and moves on as soon as its pods have
// stopped and their volumes are torn down: CSI drivers run in a later group.
func (m *Manager) stopPods(ctx context.Context) {
	running := func(last int) []*podstate.Snapshot {
		return slices.DeleteFunc(m.Pods.AllSnapshots(), func(s *podstate.Snapshot) bool {
			return s.Stage == podstate.Admitting || s.Stage >= podstate.Stopped || m.groupOf(s.Pod) > last
		})
	}
	for i, g := range m.groups {
		deadline := time.Now().Add(g.period)
		members := map[types.UID]bool{} // A pod's volume can stay staged after the pod has gone.
		mounted := func() bool { return len(members) > 0 && m.Mounted(slices.Collect(maps.Keys(members))) }
		await(ctx, deadline, func() bool {
			// A pod that was being admitted as the shutdown began shows up late.
			pods := running(i)
			for _, s := range pods {
				m.terminate(s, deadline)
			}
			for _, s := range m.Pods.AllSnapshots() {
				if m.groupOf(s.Pod) == i && s.Stage != podstate.Admitting {
					members[s.Pod.UID] = true
				}
			}
			stopped := !slices.ContainsFunc(pods, func(s *podstate.Snapshot) bool { return members[s.Pod.UID] })
			return stopped && !mounted()
		})
		if i < len(m.groups)-1 {
			await(ctx, deadline.Add(cleanUpTimeout), func() bool { return !mounted() })
		}
	}
	await(ctx, time.Now().Add(cleanUpTimeout), func() bool {
		// Volumes are unmounted after a pod has stopped.
		busy := slices.ContainsFunc(m.Pods.AllSnapshots(), func(s *podstate.Snapshot) bool {
			return slices.ContainsFunc(s.Timeline, func(e podstate.TimelineEvent) bool { return e.Ongoing })
		})
		return !busy && !m.Mounted(nil) && len(running(len(m.groups))) == 0 && m.PendingStatuses() == 0
	})
}

func (m *Manager) terminate(s *podstate.Snapshot, deadline time.Time) {
	if m.terminated[s.Pod.UID] {
		return
	}
	m.terminated[s.Pod.UID] = true
	m.Pods.Terminate(s.Pod.UID, podstate.Termination{
		Cause: podstate.Disrupted, Reason: podstate.ShutDown, Message: "Pod was terminated in response to imminent node shutdown.",
		Disruption: v1.PodReasonTerminationByKubelet, Deadline: time.Now().Add(min(podstate.GracePeriod(s.Pod), time.Until(deadline))),
	})
}

// groupOf returns the index of a pod's group. A pod whose priority is below all groups is in the first.
func (m *Manager) groupOf(pod *v1.Pod) (index int) {
	for i, g := range m.groups {
		if corev1.PodPriority(pod) >= g.priority {
			index = i
		}
	}
	return index
}

// await polls until done returns true, the deadline has passed or ctx ends.
func await(ctx context.Context, deadline time.Time, done func() bool) {
	for ctx.Err() == nil && !done() && time.Now().Before(deadline) {
		sleep.For(ctx, min(pollPeriod, time.Until(deadline)))
	}
}
