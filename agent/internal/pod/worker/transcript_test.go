package worker_test

import (
	"context"
	"os"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cockroachdb/datadriven"
	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"deckhand/agent/internal/pod/checkpoint"
	"deckhand/agent/internal/pod/podtest"
	"deckhand/agent/internal/pod/worker"
	"deckhand/agent/internal/podstate"
)

// TestTranscripts runs the files in testdata, each with one pod. Besides the
// commands of [podtest.Node.Command] they have:
//
//	admit            the pod whose spec follows is admitted
//	update           its spec changes to the one that follows
//	delete grace=N   the API server marks it as deleted
//	remove           its API object goes
//	evict            the eviction manager terminates it
//	restart-agent    a new agent adopts it, and the API server has lost its status
//	                 (status=running: it shows the container as running; minutes-later=N: the time without an agent)
//	break-disk       later agents can read the checkpoint, but not write it
//	lose-checkpoint  the agent exits, and the pod's checkpoint is lost
//	log              prints what has been logged at the default level since the last time
func TestTranscripts(t *testing.T) {
	datadriven.Walk(t, "testdata", func(t *testing.T, path string) {
		synctest.Test(t, func(t *testing.T) {
			a := &agent{t: t, node: podtest.NewNode(t), exit: func() {}}
			defer func() { a.exit() }()
			datadriven.RunTest(t, path, func(_ *testing.T, d *datadriven.TestData) string {
				if d.Cmd == "log" {
					return a.takeLog()
				}
				a.command(d)
				a.node.Settle()
				lines := a.node.TakeLines()
				if a.worker != nil {
					lines = append(lines, "=> "+podtest.Describe(a.worker.Snapshot()))
				}
				return strings.Join(lines, "\n")
			})
		})
	})
}

type agent struct {
	t      *testing.T
	node   *podtest.Node
	pod    *v1.Pod
	worker *worker.Worker
	exit   func()

	checkpoints checkpoint.Store
	diskBroken  bool

	mu  sync.Mutex
	log []string
}

func (a *agent) logLine(_, line string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.log = append(a.log, strings.NewReplacer(`"level"=0 "msg"=`, "", `"pod"={"name"="web" "namespace"="default"}`, "pod=web", `"`, "").Replace(line))
}

func (a *agent) takeLog() string {
	a.mu.Lock()
	defer a.mu.Unlock()
	text := strings.Join(a.log, "\n")
	a.log = nil
	return text
}

func (a *agent) command(d *datadriven.TestData) {
	switch d.Cmd {
	case "admit":
		a.pod = a.node.ParsePod("web", d)
		a.start(worker.Fresh)
		a.worker.Admit()
	case "update":
		a.pod = a.node.ParsePod("web", d)
		a.worker.Update(a.pod)
	case "delete":
		var grace int
		d.ScanArgs(a.t, "grace", &grace)
		a.pod = podtest.Deleted(a.pod, int64(grace))
		a.worker.Update(a.pod)
	case "remove":
		a.worker.Remove()
	case "evict":
		a.worker.Terminate(podstate.Termination{Cause: podstate.Disrupted, Reason: podstate.Evicted, Deadline: time.Now().Add(10 * time.Second)})
	case "restart-agent":
		a.exit()
		if d.HasArg("minutes-later") {
			var minutes int
			d.ScanArgs(a.t, "minutes-later", &minutes)
			time.Sleep(time.Duration(minutes) * time.Minute)
		}
		if d.HasArg("status") {
			a.pod = a.worker.Snapshot().Pod.DeepCopy()
			a.pod.Status.ContainerStatuses[0].State = v1.ContainerState{Running: &v1.ContainerStateRunning{}}
		}
		a.start(worker.Adopted)
	case "break-disk":
		a.diskBroken = true
	case "lose-checkpoint":
		a.exit()
		if err := a.checkpoints.Remove(a.pod.UID); err != nil {
			a.t.Fatal(err)
		}
	default:
		a.node.Command(d)
	}
}

func (a *agent) start(arrival worker.Arrival) {
	ctx, cancel := context.WithCancel(klog.NewContext(a.t.Context(), funcr.New(a.logLine, funcr.Options{})))
	deps, tracker := a.node.NewAgent(&podtest.Resources{})
	stored, err := deps.Checkpoints.LoadAll(logr.Discard())
	if err != nil {
		a.t.Fatal(err)
	}
	a.checkpoints = deps.Checkpoints
	if a.diskBroken {
		deps.Checkpoints.Dir = os.DevNull // It is no folder.
	}
	if _, err := tracker.List(ctx); err != nil {
		a.t.Fatal(err)
	}
	w := worker.New(deps, worker.InitialState{Pod: a.pod, Arrival: arrival, Checkpoint: stored[a.pod.UID].Checkpoint, OnStageChange: func() {}})
	var running sync.WaitGroup
	running.Go(func() { w.Run(ctx) })
	a.worker = w
	a.node.Wake = func(types.UID) { w.Observe() }
	a.exit = func() {
		cancel()
		running.Wait()
	}
}
