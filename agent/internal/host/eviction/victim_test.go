package eviction

import (
	"context"
	"errors"
	"syscall"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"deckhand/agent/internal/podstate"
)

const hardDisk = "evictionHard: {nodefs.available: 1Gi}"

// fill has "hog" fill the disk beside two bystanders.
func (n *node) fill() {
	n.add("first", Usage{Total: 2 * mi})
	n.add("second", Usage{Total: mi})
	n.add("hog", Usage{Total: 5 << 30})
	n.set(NodeSpace, mi)
}

func TestNoPodIsEvictedWhileTheRuntimeIsAway(t *testing.T) {
	run(t, hardDisk, func(t *testing.T, n *node) {
		n.do(func() { n.away = errors.New("unavailable") })
		n.fill()
		n.after(t, time.Hour)
		n.do(func() { n.away = nil })
		n.after(t, time.Hour, "hog")
	})
}

func TestAVictimGetsItsTimeAfterTheRuntimeHasReturned(t *testing.T) {
	run(t, hardDisk, func(t *testing.T, n *node) {
		n.do(func() { n.stuck = true })
		n.fill()
		n.after(t, 11*time.Second, "hog")
		n.do(func() { n.away = errors.New("unavailable") })
		n.after(t, time.Hour, "hog")
		n.do(func() { n.away = nil })
		n.after(t, 25*time.Second, "hog")
		n.do(func() { n.stuck = false })
		n.after(t, time.Hour, "hog")
	})
}

func TestEvictionsPauseOnceTwoPodsWillNotStop(t *testing.T) {
	run(t, hardDisk, func(t *testing.T, n *node) {
		n.do(func() { n.stuck = true })
		n.fill()
		n.after(t, 40*time.Second, "hog")
		n.after(t, time.Hour, "hog", "first")
	})
}

func TestAPodEvictedBeforeARestartIsWaitedFor(t *testing.T) {
	run(t, hardDisk, func(t *testing.T, n *node) {
		n.do(func() { n.stuck = true })
		n.fill()
		n.Terminate("hog", podstate.Termination{Cause: podstate.Disrupted, Reason: podstate.Evicted, Deadline: time.Now().Add(-time.Hour)})
		n.after(t, 30*time.Second, "hog")
		n.do(func() { n.stuck = false })
		n.after(t, time.Hour, "hog")
	})
}

func TestEarlierVictimsDelayAnEvictionOnlyWhileTheyHaveALiveContainer(t *testing.T) {
	for signal, fields := range map[Signal]string{Memory: hardMemory, PIDs: "evictionHard: {pid.available: '100'}"} {
		for alive, want := range map[bool][]string{true: {"a", "b"}, false: {"a", "b", "leak"}} {
			run(t, fields, func(t *testing.T, n *node) {
				n.do(func() { n.stuck, n.alive = true, alive })
				for _, name := range []string{"a", "b"} {
					n.add(name, Usage{})
					n.Terminate(types.UID(name), podstate.Termination{Cause: podstate.Disrupted, Reason: podstate.Evicted, Deadline: time.Now()})
				}
				n.add("leak", Usage{Total: 2 << 30})
				n.set(signal, 1)
				n.after(t, 11*time.Second, want...)
				n.after(t, time.Hour, want...)
			})
		}
	}
}

func TestEarlierVictimsWithAMemoryBackedVolumeAreWaitedForOnce(t *testing.T) {
	run(t, hardMemory, func(t *testing.T, n *node) {
		n.do(func() { n.stuck = true })
		for _, name := range []string{"a", "b"} {
			n.add(name, Usage{}, func(p *v1.Pod) {
				p.Spec.Volumes = []v1.Volume{{VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: v1.StorageMediumMemory}}}}
			})
			n.Terminate(types.UID(name), podstate.Termination{Cause: podstate.Disrupted, Reason: podstate.Evicted, Deadline: time.Now()})
		}
		n.add("leak", Usage{Total: 2 << 30})
		n.set(Memory, 1)
		n.after(t, 55*time.Second, "a", "b")
		n.after(t, time.Minute, "a", "b", "leak")

		n.set(Memory, capacity)
		n.after(t, time.Hour, "a", "b", "leak")
		n.add("next", Usage{Total: 2 << 30})
		n.set(Memory, 1)
		n.after(t, 11*time.Second, "a", "b", "leak", "next")
	})
}

func TestVictimsWithNoLiveContainerGetTheirTeardownButDoNotPauseEvictions(t *testing.T) {
	run(t, hardMemory, func(t *testing.T, n *node) {
		n.do(func() { n.stuck = true })
		n.add("a", Usage{Total: 3 * mi})
		n.add("b", Usage{Total: 2 * mi})
		n.add("c", Usage{Total: mi})
		n.set(Memory, mi)
		n.after(t, 30*time.Second, "a")
		n.after(t, time.Hour, "a", "b", "c")
	})
}

func TestSpaceThatShowsLateIsWaitedForButNotForEver(t *testing.T) {
	for lag, want := range map[time.Duration][]string{time.Minute: {"hog"}, 100 * time.Second: {"hog", "first"}} {
		run(t, hardDisk, func(t *testing.T, n *node) {
			n.do(func() { n.lag = lag })
			n.fill()
			n.after(t, time.Hour, want...)
		})
	}
}

func TestCollectedGarbageIsCommittedBeforeAPodIsChosen(t *testing.T) {
	run(t, hardDisk, func(t *testing.T, n *node) {
		n.reclaim = func(context.Context) bool { n.do(func() { n.uncommitted = 2 << 30 }); return true }
		n.fill()
		n.after(t, time.Hour)
	})
}

func TestNoPodIsChosenWhileTheAgentHasNoDescriptors(t *testing.T) {
	run(t, hardDisk, func(t *testing.T, n *node) {
		n.do(func() { n.unmeasured = syscall.EMFILE })
		n.fill()
		n.after(t, time.Minute)
		n.do(func() { n.unmeasured = nil })
		n.after(t, time.Hour, "hog")
	})
}
