package switchover

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"deckhand/agent/internal/podstate"
)

// A fakeHost is a machine with one pod. It fails the test at any step that would hurt the pod.
type fakeHost struct {
	t      *testing.T
	record []byte

	selected, running Agent
	started           time.Time
	boot, restarts    int // together they make the container's id
	handedBack        bool
	pinned            bool
	deckhandRan       bool
	removed           bool // the earlier containers
	stops             int

	// What goes wrong.
	neverReady, crashes, kills Agent
	handBackErr, pinErr        error
	hookUntil                  time.Time

	// The worker dies at the step with the number dieAt. Each effect is two steps: before it, and after it.
	steps, dieAt int
	// onStop is called when the agent has been stopped.
	onStop func()
}

type died struct{}

func (h *fakeHost) step() {
	if h.steps++; h.steps == h.dieAt {
		panic(died{})
	}
}

func (h *fakeHost) effect(do func()) error {
	h.step()
	do()
	h.step()
	return nil
}

func (h *fakeHost) Save(s *Switch) error {
	return h.effect(func() { h.record, _ = json.Marshal(s) })
}

func (h *fakeHost) Observe(context.Context) (observation, error) {
	h.step()
	seen := observation{bootID: fmt.Sprint(h.boot), agent: h.running, started: h.started, crashing: h.running != "" && h.running == h.crashes}
	seen.running = []Container{{ID: fmt.Sprint(h.boot, h.restarts), Name: "etcd", Pod: "ns/etcd", Source: podstate.FromFile}}
	if h.running == h.neverReady || seen.crashing {
		seen.notReady = errors.New("the node is not Ready")
	}
	if time.Now().Before(h.hookUntil) {
		seen.stopping = []string{"container c of ns/leaving"}
	}
	return seen, nil
}

func (h *fakeHost) Stop(context.Context) error {
	return h.effect(func() {
		if h.running != "" && time.Now().Before(h.hookUntil) {
			h.t.Error("the agent was stopped while a preStop hook had run and its container had not ended")
		}
		h.running = ""
		h.stops++
		if h.onStop != nil {
			h.onStop()
		}
	})
}

func (h *fakeHost) HandBack(context.Context) error {
	if h.running != "" {
		h.t.Error("handback beside an agent")
	}
	return errors.Join(h.handBackErr, h.effect(func() { h.handedBack = h.handBackErr == nil }))
}

func (h *fakeHost) Pin(context.Context) ([]Pin, error) {
	if h.running != "" {
		h.t.Error("a manifest was edited under an agent")
	}
	return nil, errors.Join(h.pinErr, h.effect(func() { h.pinned = true }))
}

func (h *fakeHost) RemoveEarlierContainers(context.Context) ([]string, error) {
	if h.running != "" {
		h.t.Error("containers were removed under an agent")
	}
	return []string{"the exited container"}, h.effect(func() { h.removed = true })
}

func (h *fakeHost) Select(_ context.Context, agent Agent) error {
	return h.effect(func() { h.selected = agent })
}

func (h *fakeHost) Start(ctx context.Context) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return h.effect(h.start)
}

func (h *fakeHost) start() {
	if h.running != "" {
		return
	}
	h.running, h.started = h.selected, time.Now()
	if h.running == Kubelet && (!h.handedBack && h.handBackErr == nil || !h.pinned || h.deckhandRan && !h.removed) {
		h.t.Errorf("the kubelet started with handedBack=%v, pinned=%v and removed=%v", h.handedBack, h.pinned, h.removed)
	}
	if h.running == Deckhand {
		h.handedBack, h.pinned, h.deckhandRan = false, false, true
	}
	if h.running == h.kills {
		h.restarts++
	}
}

// work is one life of the worker.
func (h *fakeHost) work() (s Switch, survived bool) {
	defer func() {
		if cause := recover(); cause != nil && cause != (died{}) {
			panic(cause)
		}
	}()
	if err := json.Unmarshal(h.record, &s); err != nil {
		h.t.Fatal(err)
	}
	if err := (machine{&s, h}).run(h.t.Context()); err != nil {
		h.t.Fatal(err)
	}
	return s, true
}

type scenario struct {
	name    string
	to      Agent
	trouble func(*fakeHost, *Switch)
	want    Phase
	runs    Agent
	said    string
}

func scenarios() []scenario {
	return []scenario{
		{"to Deckhand", Deckhand, nil, Switched, Deckhand, "Containers that kept running: 1."},
		{"back", Kubelet, nil, Switched, Kubelet, "Switched: the node is Ready under the kubelet."},
		{"never Ready", Deckhand, func(h *fakeHost, _ *Switch) { h.neverReady = Deckhand }, Returned, Kubelet, "after 1m0s, the node is not Ready"},
		{"a crash loop", Deckhand, func(h *fakeHost, _ *Switch) { h.crashes = Deckhand }, Returned, Kubelet, "Deckhand keeps exiting"},
		{"a lost container", Deckhand, func(h *fakeHost, _ *Switch) { h.kills = Deckhand }, Returned, Kubelet, "container etcd of ns/etcd has stopped"},
		{"a container that may restart", Deckhand, func(h *fakeHost, s *Switch) { h.kills, s.MayRestart, s.Keep = Deckhand, []string{"ns/et*"}, nil },
			Switched, Deckhand, "Switched"},
		{"the kubelet is never Ready", Kubelet, func(h *fakeHost, _ *Switch) { h.neverReady = Kubelet }, Returned, Deckhand, "Returning to Deckhand"},
		{"no handback keeps Deckhand", Kubelet, func(h *fakeHost, _ *Switch) { h.handBackErr = errors.New("no runtime") }, Returned, Deckhand, "no runtime"},
		{"no handback does not stop a return", Deckhand, func(h *fakeHost, _ *Switch) { h.handBackErr, h.crashes = errors.New("no runtime"), Deckhand },
			Returned, Kubelet, "The return had a problem: no runtime"},
		{"no pin keeps Deckhand", Kubelet, func(h *fakeHost, _ *Switch) { h.pinErr = errors.New("read-only") }, Returned, Deckhand, "read-only"},
		{"no pin does not stop a return", Deckhand, func(h *fakeHost, _ *Switch) { h.pinErr, h.crashes = errors.New("read-only"), Deckhand },
			Returned, Kubelet, "Removed the exited container."},
		{"no return to an agent that was not well", Kubelet, func(h *fakeHost, s *Switch) { h.neverReady, s.OneWay = Kubelet, true }, Unverified, Kubelet, "It stays"},
		{"both fail", Deckhand, func(h *fakeHost, _ *Switch) { h.crashes, h.neverReady = Deckhand, Kubelet }, Unverified, Kubelet, "The return failed too"},
		{"a preStop hook is waited for", Deckhand, func(h *fakeHost, _ *Switch) { h.hookUntil = time.Now().Add(50 * time.Second) },
			Switched, Deckhand, "Waiting: container c of ns/leaving has a preStop hook"},
		{"but not for ever", Kubelet, func(h *fakeHost, _ *Switch) { h.hookUntil = time.Now().Add(time.Hour) }, Abandoned, Deckhand, "nothing was changed"},
	}
}

func (sc scenario) host(t *testing.T) *fakeHost {
	from := sc.to.other()
	h := &fakeHost{t: t, selected: from, running: from, handedBack: from == Kubelet, pinned: from == Kubelet, deckhandRan: from == Deckhand}
	seen, _ := h.Observe(t.Context())
	s := Switch{To: sc.to, Phase: Changing, Timeout: time.Minute, Keep: seen.running, BootID: seen.bootID}
	if sc.trouble != nil {
		sc.trouble(h, &s)
	}
	h.record, _ = json.Marshal(s)
	h.steps = 0
	return h
}

func (sc scenario) check(h *fakeHost, s Switch, when string) {
	h.t.Helper()
	if s.Phase != sc.want || h.running != sc.runs || h.selected != sc.runs {
		h.t.Errorf("%s: it ended as %s, with %q running and %q selected; it said %q", when, s.Phase, string(h.running), string(h.selected), s.Log)
	}
	if calledOff := sc.to == Kubelet && (h.handBackErr != nil || h.pinErr != nil); calledOff && h.removed {
		h.t.Errorf("%s: it removed containers for a switch that it called off", when)
	}
}

func TestASwitch(t *testing.T) {
	for _, sc := range scenarios() {
		t.Run(sc.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				h := sc.host(t)
				s, _ := h.work()
				sc.check(h, s, "undisturbed")
				if !strings.Contains(strings.Join(s.Log, "\n"), sc.said) {
					t.Errorf("it said %q, want %q", s.Log, sc.said)
				}
				if sc.want == Abandoned && h.stops > 0 {
					t.Error("it stopped the agent")
				}
			})
		})
	}
}

func TestASwitchEndsTheSameIfItDiesAtAnyStep(t *testing.T) {
	for _, sc := range scenarios() {
		for _, reboot := range []bool{false, true} {
			t.Run(fmt.Sprint(sc.name, ", reboot ", reboot), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					for step := 1; ; step++ {
						h := sc.host(t)
						if reboot && h.kills != "" && sc.want != Switched {
							h.neverReady = h.kills // A reboot hides which containers were lost.
						}
						h.dieAt = step
						if _, survived := h.work(); survived {
							if step < 10 {
								t.Errorf("it has only %d steps", step)
							}
							return
						}
						if reboot {
							h.boot, h.running = h.boot+1, ""
							h.start()
						}
						s, _ := h.work()
						sc.check(h, s, fmt.Sprint("killed at step ", step))
					}
				})
			})
		}
	}
}

func TestAReturnTellsWhatWasLost(t *testing.T) {
	lost := []string{"Lost: container etcd of ns/etcd has stopped."}
	for name, tc := range map[string]struct {
		trouble func(*fakeHost)
		want    []string
	}{
		"nothing":                      {func(*fakeHost) {}, nil},
		"the kubelet ends a container": {func(h *fakeHost) { h.kills = Kubelet }, lost},
		"and the return fails too":     {func(h *fakeHost) { h.kills, h.neverReady = Kubelet, Kubelet }, lost},
		"a reboot ends it":             {func(h *fakeHost) { h.onStop = func() { h.boot++ } }, nil},
	} {
		synctest.Test(t, func(t *testing.T) {
			h := scenario{to: Deckhand}.host(t)
			h.crashes = Deckhand
			tc.trouble(h)
			s, _ := h.work()
			got := slices.DeleteFunc(slices.Clone(s.Log), func(line string) bool { return !strings.HasPrefix(line, "Lost") })
			if h.running != Kubelet || !slices.Equal(got, tc.want) {
				t.Errorf("%s: it said %q, want %q", name, s.Log, tc.want)
			}
		})
	}
}

func TestAWorkerThatIsAskedToStopLeavesAnAgentRunning(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := scenario{to: Deckhand}.host(t)
		ctx, cancel := context.WithCancel(t.Context())
		h.onStop = cancel
		err := machine{&Switch{To: Deckhand, Phase: Changing}, h}.run(ctx)
		if !errors.Is(err, context.Canceled) || h.running != Deckhand {
			t.Errorf("it returned %v, with %q running", err, string(h.running))
		}
	})
}

func TestWhichContainersAreLost(t *testing.T) {
	service, job := Container{ID: "c", Name: "c", Pod: "ns/p", PodUID: "p", Source: podstate.FromAPI}, Container{ID: "c", Name: "c", Pod: "ns/p", PodUID: "p", Source: podstate.FromAPI, MayFinish: true}
	wanted, stopped := map[types.UID]string{"p": ""}, []string{"container c of ns/p has stopped"}
	for name, tc := range map[string]struct {
		was  Container
		seen observation
		want []string
	}{
		"it runs":                  {service, observation{pods: wanted, running: []Container{service}}, nil},
		"it has stopped":           {service, observation{pods: wanted}, stopped},
		"its pod was deleted":      {service, observation{}, nil},
		"nobody could be asked":    {service, observation{pods: wanted, err: errors.New("down")}, nil},
		"it runs, but is rejected": {service, observation{pods: map[types.UID]string{"p": "NodeAffinity"}, running: []Container{service}}, []string{"pod ns/p was failed (NodeAffinity)"}},
		"a job has finished":       {job, observation{pods: wanted}, nil},
		"a job was killed":         {job, observation{pods: wanted, killed: []string{"c"}}, stopped},
	} {
		if got := tc.seen.lost([]Container{tc.was}); !slices.Equal(got, tc.want) {
			t.Errorf("%s: got %q, want %q", name, got, tc.want)
		}
	}
}
