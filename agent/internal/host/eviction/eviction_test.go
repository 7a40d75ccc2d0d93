package eviction

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"deckhand/agent/internal/config/configtest"
	"deckhand/agent/internal/podstate"
)

const mi, capacity = 1 << 20, 100 << 30

// A node is the meter and the pods. An ended pod stops at its deadline, and frees what it used.
type node struct {
	*Manager
	mu           sync.Mutex
	available    map[Signal]int64
	broken       error
	pods         []*podstate.Snapshot
	uses         map[types.UID]Usage
	terminations map[types.UID]podstate.Termination
	order        []string
	held         []v1.NodeConditionType
	measured     int
	notifier     func()
	reclaim      func(context.Context) bool
	stuck        bool
	alive        bool          // a stopping pod has a running container
	away         error         // the runtime's; no pod stops meanwhile
	unmeasured   error         // no pod's use can be read, and no notifier set
	lag          time.Duration // before what a pod used shows as free
	uncommitted  int64         // freed, and shown only by Commit
	cache, mark  int64
}

func run(t *testing.T, fields string, test func(*testing.T, *node)) {
	cfg := configtest.New(t, fields)
	synctest.Test(t, func(t *testing.T) {
		n := &node{available: map[Signal]int64{}, uses: map[types.UID]Usage{}, terminations: map[types.UID]podstate.Termination{}}
		var err error
		if n.Manager, err = New(Options{
			Config: cfg, Meter: n, Pods: n, Events: n, Evicted: func(string) {}, PingRuntime: n.ping,
			SetPressure: func(c []v1.NodeConditionType) { n.do(func() { n.held = c }) },
			Reclaim:     func(ctx context.Context, _ bool) bool { return n.reclaim != nil && n.reclaim(ctx) },
		}); err != nil {
			t.Fatal(err)
		}
		go n.Run(t.Context())
		synctest.Wait()
		test(t, n)
	})
}

func (n *node) do(f func())                   { n.mu.Lock(); defer n.mu.Unlock(); f() }
func (n *node) set(signal Signal, left int64) { n.do(func() { n.available[signal] = left }) }

func (n *node) add(name string, use Usage, edits ...func(*v1.Pod)) {
	pod := &v1.Pod{Spec: v1.PodSpec{Containers: []v1.Container{{Name: "c"}}}}
	pod.Name, pod.UID = name, types.UID(name)
	for _, edit := range edits {
		edit(pod)
	}
	n.do(func() {
		n.pods, n.uses[pod.UID] = append(n.pods, &podstate.Snapshot{Pod: pod, Stage: podstate.Active}), use
	})
}

func priority(n int32) func(*v1.Pod) { return func(p *v1.Pod) { p.Spec.Priority = &n } }

func requests(amount string) func(*v1.Pod) {
	return func(p *v1.Pod) {
		p.Spec.Containers[0].Resources.Requests = v1.ResourceList{v1.ResourceMemory: resource.MustParse(amount)}
	}
}

func (n *node) Level(_ context.Context, signal Signal) (level Level, err error) {
	n.do(func() {
		level, err = Level{capacity, capacity, n.cache}, n.broken
		if left, has := n.available[signal]; has {
			level.Available = left
		}
	})
	return level, err
}

func (n *node) Usage(ctx context.Context, _ Signal, s *podstate.Snapshot) (Usage, error) {
	return n.Storage(ctx, s)
}

func (n *node) Storage(_ context.Context, s *podstate.Snapshot) (use Usage, err error) {
	n.do(func() {
		n.measured++
		err = n.unmeasured
		if err == nil {
			use = n.uses[s.Pod.UID]
		}
	})
	return use, err
}

func (n *node) ping(context.Context) (err error) {
	n.do(func() { err = n.away })
	return err
}

func (n *node) Commit(_ context.Context, signal Signal) error {
	n.do(func() {
		if n.uncommitted > 0 {
			n.available[signal], n.uncommitted = n.available[signal]+n.uncommitted, 0
		}
	})
	return nil
}

func (n *node) free(amount int64) {
	for signal := range maps.Keys(n.available) {
		n.available[signal] += amount
	}
}

func (n *node) Notify(_ context.Context, _ Signal, mark int64, wake func()) (err error) {
	n.do(func() {
		err = n.unmeasured
		if err == nil {
			n.notifier, n.mark = wake, mark
		}
	})
	return err
}

func (n *node) AnnotatedEvent(runtime.Object, map[string]string, string, string, string) {}

func (n *node) AllSnapshots() (all []*podstate.Snapshot) {
	n.do(func() {
		for i, s := range n.pods {
			if end := s.Checkpoint.Termination; end != nil && s.Stage == podstate.Stopping && !end.Deadline.After(time.Now()) && !n.stuck && n.away == nil {
				n.pods[i] = &podstate.Snapshot{Pod: s.Pod, Checkpoint: s.Checkpoint, Stage: podstate.Stopped}
				if used := n.uses[s.Pod.UID].Total; n.lag == 0 {
					n.free(used)
				} else {
					time.AfterFunc(n.lag, func() { n.do(func() { n.free(used) }) })
				}
			}
		}
		all = slices.Clone(n.pods)
	})
	return all
}

func (n *node) Recreate(types.UID) {}

func (n *node) Terminate(uid types.UID, termination podstate.Termination) {
	n.do(func() {
		n.terminations[uid], n.order = termination, append(n.order, string(uid))
		i := slices.IndexFunc(n.pods, func(s *podstate.Snapshot) bool { return s.Pod.UID == uid })
		n.pods[i] = &podstate.Snapshot{Pod: n.pods[i].Pod, Stage: podstate.Stopping, Checkpoint: podstate.Checkpoint{Termination: &termination}}
		if n.alive {
			n.pods[i].Observed.Instances = []podstate.Instance{{State: podstate.Running}}
		}
	})
}

// after lets time pass, and compares all evictions so far.
func (n *node) after(t *testing.T, d time.Duration, want ...string) {
	t.Helper()
	n.do(func() {}) // Orders the test's earlier reads before the manager's next writes.
	time.Sleep(d)
	synctest.Wait()
	var order []string
	n.do(func() { order = n.order })
	if !slices.Equal(order, want) {
		t.Fatalf("evicted %q, want %q", order, want)
	}
}

const hardMemory = "evictionHard: {memory.available: 1Gi}\n"

func TestRanking(t *testing.T) {
	run(t, hardMemory, func(t *testing.T, n *node) {
		n.add("under-request", Usage{Total: 90 * mi}, requests("100Mi"), priority(-5))
		n.add("important", Usage{Total: 80 * mi}, priority(1000))
		n.add("small-excess", Usage{Total: 45 * mi}, requests("35Mi"))
		n.add("large-excess", Usage{Total: 30 * mi, Containers: map[string]int64{"c": 29 * mi}}, requests("1Mi"))
		n.add("critical", Usage{Total: 500 * mi}, priority(2_000_000_000))
		n.add("static", Usage{Total: 500 * mi})
		n.pods[5].Checkpoint.Origin.Source = podstate.FromFile
		n.set(Memory, 50*mi)
		n.after(t, time.Hour, "large-excess", "small-excess", "important", "under-request")
		got := n.terminations["large-excess"]
		if diff := cmp.Diff(podstate.Termination{
			Cause: podstate.Disrupted, Reason: "Evicted", Disruption: "TerminationByKubelet", Deadline: got.Deadline,
			Message: "The node was low on resource: memory. Threshold quantity: 1Gi, available: 50Mi (memory.available). " +
				"The pod was using 30Mi, request is 1Mi. Container c was using 29Mi, request is 1Mi.",
		}, got); diff != "" {
			t.Error(diff)
		}
	})
}

func TestEvictionStopsAtTheMinimumReclaim(t *testing.T) {
	for reclaim, want := range map[string][]string{"0": {"a"}, "150Mi": {"a", "b"}} {
		run(t, hardMemory+"evictionMinimumReclaim: {memory.available: '"+reclaim+"'}", func(t *testing.T, n *node) {
			for _, name := range []string{"a", "b", "c"} {
				n.add(name, Usage{Total: 100 * mi})
			}
			n.set(Memory, 1000*mi)
			n.after(t, time.Hour, want...)
		})
	}
}

func TestTheKernelsNotificationNeedsNoPoll(t *testing.T) {
	run(t, hardMemory, func(t *testing.T, n *node) {
		n.add("leak", Usage{Total: 2 << 30})
		n.after(t, time.Second)
		n.set(PodsMemory, mi)
		n.notifier()
		n.after(t, 0, "leak")
		if end := n.terminations["leak"]; time.Until(end.Deadline) != time.Second {
			t.Errorf("a hard eviction ends as %+v, want the kubelet's second of grace", end)
		}
	})
}

func TestANotifierThatFoundNoDescriptorIsSetLater(t *testing.T) {
	run(t, hardMemory, func(t *testing.T, n *node) {
		n.do(func() { n.cache, n.mark, n.unmeasured = 50<<30, 0, syscall.EMFILE })
		n.after(t, time.Minute)
		n.do(func() { n.unmeasured = nil })
		n.after(t, time.Minute)
		if n.mark == 0 {
			t.Error("there is no notifier")
		}
	})
}

func TestTheNotifierMovesWithTheCache(t *testing.T) {
	run(t, hardMemory, func(t *testing.T, n *node) {
		for _, cache := range []int64{0, 50 << 30, 0} {
			n.do(func() { n.cache = cache })
			n.after(t, time.Minute)
			if n.mark != capacity-1<<30+cache+mi {
				t.Errorf("with %d bytes of cache the notifier is at %d", cache, n.mark)
			}
		}
	})
}

const softMemory = hardMemory + `evictionSoft: {memory.available: 2Gi}
evictionSoftGracePeriod: {memory.available: 1m}
evictionMaxPodGracePeriod: 20
`

func TestASoftThresholdSetsItsConditionAtOnceAndEvictsLater(t *testing.T) {
	run(t, softMemory, func(t *testing.T, n *node) {
		n.add("p", Usage{Total: 1 << 30})
		n.set(Memory, 1500*mi)
		n.after(t, 50*time.Second)
		if len(n.held) != 1 {
			t.Errorf("conditions %v", n.held)
		}
		n.set(Memory, capacity) // The grace period starts anew.
		n.after(t, time.Second)
		n.set(Memory, 1500*mi)
		n.after(t, 68*time.Second)
		n.after(t, 3*time.Second, "p")
		if end := n.terminations["p"]; time.Until(end.Deadline) < 17*time.Second || time.Until(end.Deadline) > 20*time.Second {
			t.Errorf("termination %+v at %v", end, time.Now())
		}
		n.after(t, 5*time.Minute, "p")
		if len(n.held) != 1 {
			t.Error("the condition did not last its transition period")
		}
		n.after(t, 30*time.Second, "p")
		if len(n.held) != 0 {
			t.Error("the condition outlasted its transition period")
		}
	})
}

func TestAHardThresholdWaitsForASoftEviction(t *testing.T) {
	run(t, softMemory, func(t *testing.T, n *node) {
		n.add("leak", Usage{Total: 4 << 30})
		n.add("bystander", Usage{Total: mi})
		n.set(Memory, 1500*mi)
		n.after(t, 75*time.Second, "leak")
		n.set(Memory, mi)
		n.after(t, time.Hour, "leak")
	})
}

func TestNoPodIsEvicted(t *testing.T) {
	for name, tc := range map[string]struct {
		fields string
		broken error
	}{
		"at 0%":        {"evictionHard: {memory.available: 0%}", nil},
		"at 100%":      {"evictionHard: {memory.available: 100%}", nil},
		"on ignorance": {hardMemory, errors.New("unreadable")},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, tc.fields, func(t *testing.T, n *node) {
				n.do(func() { n.broken = tc.broken })
				n.add("p", Usage{Total: mi})
				n.set(Memory, 0)
				n.after(t, time.Hour)
				if n.measured != 0 || len(n.held) != 0 {
					t.Errorf("measured %d pods, conditions %v", n.measured, n.held)
				}
			})
		})
	}
}

func TestGarbageGoesBeforeAPod(t *testing.T) {
	run(t, "", func(t *testing.T, n *node) {
		n.reclaim = func(context.Context) bool { n.set(ImageSpace, capacity); return true }
		n.add("p", Usage{Total: mi})
		n.set(ImageSpace, mi)
		n.after(t, time.Minute)
		if !slices.Equal(n.held, []v1.NodeConditionType{v1.NodeDiskPressure}) {
			t.Errorf("conditions %v", n.held)
		}
	})
}

func TestASlowCollectionDoesNotDelayMemory(t *testing.T) {
	run(t, "", func(t *testing.T, n *node) {
		n.reclaim = func(ctx context.Context) bool { <-ctx.Done(); return false }
		n.add("p", Usage{Total: 1 << 30})
		n.set(NodeInodes, 1)
		n.after(t, time.Minute)
		n.set(Memory, mi)
		n.after(t, 11*time.Second, "p")
	})
}

func TestOldStatsDoNotChooseThePod(t *testing.T) {
	run(t, "evictionHard: {nodefs.available: 1Gi}", func(t *testing.T, n *node) {
		n.add("bystander", Usage{Total: mi, AsOf: time.Now()})
		n.add("filler", Usage{AsOf: time.Now()})
		n.set(NodeSpace, mi)
		n.after(t, 15*time.Second)
		n.do(func() { n.uses["filler"] = Usage{Total: 5 << 30, AsOf: time.Now()} })
		n.after(t, time.Minute, "filler")
	})
}

func TestPIDsGoByPriorityAndThenByCount(t *testing.T) {
	run(t, "evictionHard: {pid.available: '1000'}", func(t *testing.T, n *node) {
		n.add("important", Usage{Total: 300}, priority(1))
		n.add("few", Usage{Total: 2})
		n.add("many", Usage{Total: 200})
		n.set(PIDs, 10)
		n.after(t, time.Minute, "many", "few", "important")
	})
}

func TestAdmission(t *testing.T) {
	tolerant := func(p *v1.Pod) {
		p.Spec.Tolerations = []v1.Toleration{{Key: v1.TaintNodeMemoryPressure, Operator: v1.TolerationOpExists}}
	}
	for signal, want := range map[Signal][]bool{Memory: {false, true, true, true}, NodeSpace: {false, false, false, true}} {
		run(t, "", func(t *testing.T, n *node) {
			n.set(signal, 0)
			n.after(t, time.Minute)
			for i, edit := range []func(*v1.Pod){priority(0), requests("1Mi"), tolerant, priority(2_000_000_000)} {
				pod := &v1.Pod{Spec: v1.PodSpec{Containers: []v1.Container{{Name: "c"}}}}
				edit(pod)
				if (n.Admit(pod) == nil) != want[i] {
					t.Errorf("%s: pod %d: got %v, want admitted=%v", signal, i, n.Admit(pod), want[i])
				}
			}
		})
	}
}

func TestStorageLimits(t *testing.T) {
	limited := func(p *v1.Pod) {
		limits := v1.ResourceRequirements{Limits: v1.ResourceList{v1.ResourceEphemeralStorage: resource.MustParse("2Mi")}}
		p.Spec.Containers = []v1.Container{{Name: "c", Resources: limits}, {Name: "d", Resources: limits}}
		p.Spec.Volumes = []v1.Volume{{Name: "v", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{SizeLimit: new(resource.MustParse("1Mi"))}}}}
	}
	run(t, "", func(t *testing.T, n *node) {
		n.add("unlimited", Usage{Total: 99 * mi})
		n.add("critical", Usage{Total: 99 * mi}, limited, priority(2_000_000_000))
		n.add("at-its-limits", Usage{Total: 4 * mi, Containers: map[string]int64{"c": 2 * mi}, Volumes: map[string]int64{"v": mi}}, limited)
		n.add("volume", Usage{Volumes: map[string]int64{"v": mi + 1}}, limited)
		n.add("sum", Usage{Total: 4*mi + 1}, limited)
		n.add("container", Usage{Containers: map[string]int64{"d": 2*mi + 1}}, limited)
		n.add("brief-peak", Usage{Volumes: map[string]int64{"v": 9 * mi}}, limited)
		n.after(t, 10*time.Second)
		if n.measured != 5 {
			t.Errorf("measured %d pods", n.measured)
		}
		n.after(t, 55*time.Second, "sum", "container")
		n.do(func() { n.uses["brief-peak"] = Usage{} })
		n.after(t, 5*time.Second, "sum", "container", "volume")
		n.after(t, time.Hour, "sum", "container", "volume")
		if n.terminations["sum"].Disruption != "" {
			t.Errorf("termination %+v", n.terminations["sum"])
		}
	})
}
