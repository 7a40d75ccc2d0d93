package eviction

import (
	"context"
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"deckhand/agent/internal/podstate"
)

const (
	// cleanUpTimeout is how long after its deadline an evicted pod is waited for,
	// counted while the runtime answers and nothing is being freed.
	cleanUpTimeout = 30 * time.Second
	// freeTimeout is how long deleted files may take to show as free space. btrfs
	// needs two commits, 30 s apart, for a deleted subvolume.
	freeTimeout = 70 * time.Second
	// maxStuck is how many evicted pods may fail to stop before no more are evicted.
	maxStuck = 2
)

// A victim is an evicted pod whose effect on a threshold is awaited.
type victim struct {
	uid       types.UID
	threshold *threshold
	expected  int64     // the level that shows that its use has been freed
	highest   int64     // the best level since the eviction
	since     time.Time // cleanUpTimeout counts from here
	goneAt    time.Time // when it was cleaned up; zero until then
}

func newVictim(uid types.UID, deadline time.Time, t *threshold, use int64) *victim {
	// Half, since files may be shared or compressed, and other pods write meanwhile.
	return &victim{uid: uid, threshold: t, since: deadline, highest: t.level.Available, expected: t.level.Available + use/2}
}

// cleaningUp reports whether an evicted pod has yet to stop, or to be unmounted and deleted.
// That matters for memory too: only the unmount frees a memory-backed emptyDir.
func cleaningUp(s *podstate.Snapshot) bool {
	return s.Stage < podstate.Stopped || slices.ContainsFunc(s.Timeline, func(e podstate.TimelineEvent) bool { return e.Ongoing })
}

// mayYetFree reports whether the stop of a pod that was evicted earlier may still bring
// relief. The memory and PIDs of its processes are free once its containers have ended,
// although the pod stays Stopping for as long as its network plugin or DRA driver is down.
func (m *monitor) mayYetFree(s *podstate.Snapshot) bool {
	return s.Stage < podstate.Stopped && (m.condition == v1.NodeDiskPressure || s.Observed.AnyAlive())
}

// holdsOnlyTmpfs reports whether a stopping pod has no live container, but a memory-backed
// emptyDir whose unmount may relieve this monitor. Such a pod is waited for once, and
// never counts as stuck.
func (m *monitor) holdsOnlyTmpfs(s *podstate.Snapshot) bool {
	return m.condition == v1.NodeMemoryPressure && s.Stage == podstate.Stopping && !s.Observed.AnyAlive() &&
		slices.ContainsFunc(s.Pod.Spec.Volumes, func(v v1.Volume) bool { return v.EmptyDir != nil && v.EmptyDir.Medium == v1.StorageMediumMemory })
}

// forgetOverdue gives overdue victims a new wait in the next shortage, except those that hold only a tmpfs.
func (m *monitor) forgetOverdue() {
	maps.DeleteFunc(m.overdue, func(uid types.UID, _ bool) bool {
		return !slices.ContainsFunc(m.Pods.AllSnapshots(), func(s *podstate.Snapshot) bool { return s.Pod.UID == uid && m.holdsOnlyTmpfs(s) })
	})
}

// followVictim forgets the last victim once it has had its effect, or the time
// for it. t is the threshold that is due, or nil.
func (m *monitor) followVictim(ctx context.Context, t *threshold) {
	if t == nil {
		// A level that could not be read does not end the shortage.
		if m.victim == nil || m.victim.threshold.level.Capacity > 0 {
			m.victim = nil
			m.forgetOverdue()
		}
		return
	}
	pods := m.Pods.AllSnapshots()
	if m.victim == nil {
		m.adoptVictim(pods, t)
	}
	v := m.victim
	switch {
	case v == nil:
		m.holdIfStuck(pods)
		return
	case slices.ContainsFunc(pods, func(s *podstate.Snapshot) bool { return s.Pod.UID == v.uid && cleaningUp(s) }):
		if m.awaitsCleanUp(ctx, v) {
			return
		}
		m.overdue[v.uid] = true
	case m.condition == v1.NodeDiskPressure:
		if m.awaitsSpace(ctx, v) {
			return
		}
	}
	m.victim = nil
	// The last level was read before the victim was known to be gone, so it must not evict another pod.
	m.holdUntil = time.Now().Add(minInterval)
}

// adoptVictim takes on a pod that was evicted for another reason or before a
// restart, and is still stopping. Its end may be relief enough.
func (m *monitor) adoptVictim(pods []*podstate.Snapshot, t *threshold) {
	for _, s := range pods {
		end := s.Checkpoint.Termination
		if end == nil || end.Cause != podstate.Disrupted || end.Reason != podstate.Evicted || m.overdue[s.Pod.UID] {
			continue
		}
		if m.holdsOnlyTmpfs(s) {
			m.victim = newVictim(s.Pod.UID, time.Now(), t, 0) // It needs no more of its grace period.
			return
		}
		if s.Stage == podstate.Stopping && m.mayYetFree(s) || m.condition == v1.NodeDiskPressure && cleaningUp(s) {
			m.victim = newVictim(s.Pod.UID, end.Deadline, t, 0)
			m.victim.extend()
			return
		}
	}
}

// extend starts the wait for the clean-up anew.
func (v *victim) extend() {
	if now := time.Now(); now.After(v.since) {
		v.since = now
	}
}

// awaitsCleanUp reports whether a victim that is still being cleaned up has time left.
func (m *monitor) awaitsCleanUp(ctx context.Context, v *victim) bool {
	if available := v.threshold.level.Available; m.condition == v1.NodeDiskPressure && available > v.highest {
		v.highest = available // Millions of files take minutes to delete.
		v.extend()
	}
	asked := time.Now()
	if err := m.PingRuntime(ctx); err != nil || time.Since(asked) > maxInterval {
		v.extend()
	}
	return time.Since(v.since) <= cleanUpTimeout
}

// awaitsSpace reports whether the space of a victim that has gone may yet show.
func (m *monitor) awaitsSpace(ctx context.Context, v *victim) bool {
	if v.goneAt.IsZero() {
		m.commit(ctx, v.threshold.signal)
		v.goneAt = time.Now()
	}
	level, waited := v.threshold.level, time.Since(v.goneAt)
	if level.Available > v.highest {
		v.highest = level.Available
		v.since = time.Now()
	}
	settled := waited >= settleTime && time.Since(v.since) >= settleTime
	return waited < freeTimeout && (!settled || v.highest < v.expected)
}

// holdIfStuck puts off further evictions while earlier victims fail to stop. The next
// pod would probably not stop either, and would be lost for nothing.
func (m *monitor) holdIfStuck(pods []*podstate.Snapshot) {
	stuck := 0
	for _, s := range pods {
		if m.overdue[s.Pod.UID] && m.mayYetFree(s) {
			stuck++
		}
	}
	if stuck >= maxStuck {
		m.holdUntil = time.Now().Add(settleTime)
	}
}
