package actions

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"

	"deckhand/agent/internal/pod/plan"
	"deckhand/agent/internal/podstate"
	"deckhand/internal/limiter"
)

const (
	// exitTimeout is how long the agent's exit waits for a call that must not be cancelled.
	exitTimeout = 10 * time.Second
	// checkpointTimeout is how long an action waits for the pod's checkpoint to reach the disk.
	checkpointTimeout = time.Second
	// resumeCheckpointTimeout replaces it where a write that is too slow costs a postStart hook.
	resumeCheckpointTimeout = 10 * time.Second
)

// A Request is an action, with what the worker knew of the pod when it began it.
type Request struct {
	podstate.Action
	Pod      *v1.Pod
	Origin   podstate.Origin
	Observed podstate.Observation
	Node     plan.Node
	// Handler is shared by all of the pod's actions.
	Handler *RuntimeHandler
	// Pulled is, for StartContainer, the result of the container's PullImage.
	Pulled PulledImages
	// Retry means that the action has failed before.
	Retry bool

	// Agent ends when the agent exits, whereas the action's own context also
	// ends when the plan no longer lists the action.
	Agent context.Context
	// Checkpointed is closed once the decisions that led to the action are on
	// disk, or have failed to get there. It is nil if they already are.
	Checkpointed <-chan struct{}
	// SetPostStartPending checkpoints whether a container's postStart hook is
	// pending. The channel gets the result of the write.
	SetPostStartPending func(id string, pending bool) <-chan error
	// OnWait is told what the action is waiting for, and "" when it goes on.
	OnWait func(cause string)
	// Observe has the worker read the runtime before the action has ended.
	Observe func()
}

// A Result is what the worker needs to know of an action, whether or not it succeeded.
type Result struct {
	// Pulled is set by PullImage.
	Pulled PulledImages
	// CalledRuntime means that the runtime was asked to create or start something,
	// which may therefore exist even if the action failed.
	CalledRuntime bool
}

// An execution is one action while it runs.
type execution struct {
	*Executor
	Request
	result Result
}

// Run carries out one action, and returns when it has ended.
func (e *Executor) Run(ctx context.Context, request Request) (Result, error) {
	x := &execution{Executor: e, Request: request}
	err := x.run(ctx)
	return x.result, err
}

func (x *execution) run(ctx context.Context) error {
	uid := x.Pod.UID
	switch x.Kind {
	case podstate.MountVolumes:
		if err := x.makePodDir(uid); err != nil {
			return err
		}
		return x.Volumes.WaitMounted(ctx, x.Pod, x.OnWait)
	case podstate.PrepareResources:
		return x.Resources.Prepare(ctx, x.Pod, x.OnWait)
	case podstate.RunSandbox:
		return x.runSandbox(ctx)
	case podstate.PullImage:
		return x.pullImages(ctx)
	case podstate.StartContainer:
		return x.startContainer(ctx)
	case podstate.ApplyResize:
		return x.Resources.Actuate(ctx, uid, x.Observed.ReadySandbox().ID)
	case podstate.RunPreStop:
		x.awaitCheckpoint(ctx)
		return x.runPreStop(ctx)
	case podstate.StopContainer:
		x.awaitCheckpoint(ctx)
		return x.stopContainer(ctx)
	case podstate.RemoveContainer:
		return x.removeContainer(ctx)
	case podstate.StopSandbox:
		return x.stopSandbox(ctx)
	case podstate.RemoveSandbox:
		return x.removeSandbox(ctx)
	case podstate.ReleaseResources:
		return x.Resources.Release(ctx, uid)
	case podstate.UnmountVolumes:
		x.Objects.UnregisterPod(uid)
		defer x.Objects.UnregisterPod(uid) // A volume's refresh that was under way may have fetched a token since.
		return x.Volumes.Release(ctx, uid, x.OnWait)
	case podstate.RemoveCgroup:
		return x.Resources.RemoveCgroup(uid)
	case podstate.RemoveFiles:
		return x.removeFiles()
	}
	return fmt.Errorf("unknown action %q", x.Kind)
}

// acquireRuntime waits until the limiter lets the action call the runtime.
// release may be called more than once.
func (x *execution) acquireRuntime(ctx context.Context, priority limiter.Priority) (release func(), err error) {
	waited := false
	release, err = x.Limiter.Acquire(ctx, priority, func() {
		waited = true
		x.OnWait("it waits its turn while the runtime is busy with other pods")
	})
	if waited {
		x.OnWait("")
	}
	return release, err
}

// uncancellableContext returns the context for a call that must not be cut off.
// It ends only when the agent has been exiting for exitTimeout.
func (x *execution) uncancellableContext() (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(x.Agent))
	stop := context.AfterFunc(x.Agent, func() { time.AfterFunc(exitTimeout, cancel) })
	return ctx, func() {
		stop()
		cancel()
	}
}

// awaitCheckpoint lets a decision reach the disk before it is carried out. It
// gives up soon, so that a full or hung disk never holds up a stop.
func (x *execution) awaitCheckpoint(ctx context.Context) {
	if x.Checkpointed == nil {
		return
	}
	select {
	case <-x.Checkpointed:
	case <-ctx.Done():
	case <-time.After(checkpointTimeout):
	}
}

// warn sends a Warning event about the action's container or pod, unless the
// agent's own exit may be the cause.
func (x *execution) warn(reason string, err error) {
	if x.Agent.Err() == nil {
		x.Events.Event(podstate.EventObject(x.Pod, x.Container), v1.EventTypeWarning, reason, err.Error())
	}
}

// runtimeMessage drops gRPC's preamble from a runtime's error, since users read it.
func runtimeMessage(err error) error { return errors.New(status.Convert(err).Message()) }
