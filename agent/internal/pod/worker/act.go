package worker

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"deckhand/agent/internal/pod/actions"
	"deckhand/agent/internal/pod/plan"
	"deckhand/agent/internal/podstate"
	"deckhand/cm"
	"deckhand/internal/backoff"
	"deckhand/volumemanager"
)

// A runningAction is an action that the executor has not finished yet.
type runningAction struct {
	podstate.Action
	began     time.Time
	cancel    context.CancelFunc
	cancelled bool
	// postStartDone is the id of the container whose hook is pending no more. The
	// action's goroutine sets it, so it may be read only after that has ended.
	postStartDone string
}

// act starts the planned actions that are not running, and cancels the running
// ones that are no longer planned.
func (s *state) act(planned []podstate.Action) {
	for key, running := range s.running {
		stillPlanned := slices.ContainsFunc(planned, func(a podstate.Action) bool { return a.ActionKey == key })
		if !stillPlanned && !isCleanUp(key.Kind) {
			running.cancelled = true
			running.cancel()
		}
	}
	for _, action := range planned {
		// An action conflicts with itself. One that is held up by another is
		// planned again when that one ends.
		if !s.conflictsWithRunning(action.ActionKey) {
			s.startAction(action)
		}
	}
}

// isCleanUp reports whether an action is never cancelled, since its work is needed in any case.
func isCleanUp(kind podstate.ActionKind) bool {
	return kind == podstate.StopSandbox || kind == podstate.RemoveSandbox || kind == podstate.RemoveContainer
}

func (s *state) conflictsWithRunning(key podstate.ActionKey) bool {
	for running := range s.running {
		if running.Conflicts(key) {
			return true
		}
	}
	return false
}

// startAction hands an action to the executor, in a goroutine that reports back to actionEnded.
func (s *state) startAction(action podstate.Action) {
	ctx, cancel := context.WithCancel(s.ctx)
	running := &runningAction{Action: action, began: time.Now(), cancel: cancel}
	s.running[action.ActionKey] = running
	s.InFlight = append(s.InFlight, action)
	klog.FromContext(ctx).V(2).Info("Acting", "action", action.Kind, "containerName", action.Container, "why", action.Reason)
	switch action.Kind {
	case podstate.RunPreStop, podstate.StopContainer:
		s.announceStop(action.ActionKey)
		s.checkpointDisruptedContainer(action.ActionKey)
	case podstate.RunSandbox:
		if len(s.Observed.Sandboxes) > 0 && s.Failures[action.ActionKey].Count == 0 {
			s.logIncident("Replacing a pod's sandbox", action.Reason, "sandboxID", s.Observed.Sandboxes[0].ID)
		}
	case podstate.RemoveContainer:
		s.checkpointInterruptedStart(s.Observed.ByID(action.ID))
	}
	request := actions.Request{
		Action: action, Pod: s.Pod, Origin: s.Checkpoint.Origin, Observed: s.Observed, Node: s.Node,
		Handler: &s.handler, Pulled: s.pulled[action.Container], Retry: s.Failures[action.ActionKey].Count > 0,
		Agent: s.ctx, Checkpointed: s.checkpointWritten(), Observe: s.Observe,
		SetPostStartPending: s.postStartRecorder(running),
		OnWait: func(cause string) {
			s.inbox.Send(func(s *state) {
				if s.running[action.ActionKey] == running {
					s.Progress[action.ActionKey] = cause
				}
			})
		},
	}
	s.children.Go(func() {
		defer cancel()
		result, err := s.deps.Executor.Run(ctx, request)
		s.inbox.Send(func(s *state) { s.actionEnded(running, result, err) })
	})
}

// checkpointDisruptedContainer records that an eviction, a preemption or a
// shutdown is stopping a container. If the pod is revived, the container then
// restarts even though it may have exited with code 0.
func (s *state) checkpointDisruptedContainer(stop podstate.ActionKey) {
	termination := s.Checkpoint.Termination
	if termination == nil || termination.Cause != podstate.Disrupted || slices.Contains(termination.Interrupted, stop.ID) {
		return
	}
	if c, inSpec := podstate.ContainerNamed(s.spec, stop.Container); inSpec && plan.RestartPolicy(s.spec, c) != v1.RestartPolicyNever {
		changed := *termination // Snapshots share the old one.
		changed.Interrupted = append(slices.Clip(termination.Interrupted), stop.ID)
		s.Checkpoint.Termination = &changed
		s.checkpointNow()
	}
}

// checkpointInterruptedStart records that an instance which is about to be
// removed may have run, so that a restarted agent does not run it again.
func (s *state) checkpointInterruptedStart(instance *podstate.Instance) {
	if instance.StartInterrupted {
		s.Checkpoint.InterruptedStarts = withEntry(s.Checkpoint.InterruptedStarts, instance.Name, instance.Attempt)
		s.checkpointNow()
	}
}

func (s *state) actionEnded(action *runningAction, result actions.Result, err error) {
	delete(s.running, action.ActionKey)
	delete(s.Progress, action.ActionKey)
	switch action.Kind {
	case podstate.RunSandbox, podstate.StartContainer:
		// A call that failed may still have created something, whose id only a list can tell.
		s.observer.invalidate(err != nil && result.CalledRuntime)
	case podstate.StopContainer, podstate.RemoveContainer, podstate.StopSandbox, podstate.RemoveSandbox, podstate.RunPreStop, podstate.ApplyResize:
		s.observer.invalidate(false)
	}
	if handler := s.handler.Name(s.Observed); result.CalledRuntime && handler != s.Checkpoint.RuntimeHandler && s.spec.Spec.RuntimeClassName != nil {
		s.Checkpoint.RuntimeHandler = handler
		s.checkpointSoon()
	}
	if result.CalledRuntime && action.Kind == podstate.StartContainer {
		// Each start asks for its image again: the pull policy may be Always, or the image gone.
		delete(s.Done, podstate.ActionKey{Kind: podstate.PullImage, Container: action.Container, Image: action.Image})
		delete(s.pulled, action.Container)
	}
	event := podstate.TimelineEvent{At: action.began, Took: time.Since(action.began), What: string(action.Kind), Container: action.Container, Why: action.Reason}
	if err != nil {
		event.Error = err.Error()
	}
	s.addToTimeline(event)
	if err != nil && action.cancelled {
		return
	}
	if s.deps.OnAction != nil {
		s.deps.OnAction(s.spec, event, err)
	}
	if err != nil {
		s.actionFailed(action.ActionKey, err)
	} else {
		s.actionSucceeded(action.ActionKey, result)
	}
}

func (s *state) actionSucceeded(key podstate.ActionKey, result actions.Result) {
	sameKindAndContainer := func(other podstate.ActionKey) bool { return other.Kind == key.Kind && other.Container == key.Container }
	maps.DeleteFunc(s.Failures, func(failed podstate.ActionKey, _ podstate.Failure) bool {
		return failed == key || failed.ID == "" && sameKindAndContainer(failed)
	})
	switch key.Kind {
	case podstate.RunSandbox, podstate.StartContainer, podstate.StopContainer, podstate.RemoveContainer, podstate.RemoveSandbox, podstate.ApplyResize:
		// These are not marked done, since the next observation shows their result.
		// In case it does not, the action is held back for a second rather than spin.
		if key.ID != "" {
			s.Failures[key] = podstate.Failure{At: time.Now(), RetryAt: time.Now().Add(time.Second)}
		}
		return
	case podstate.RunPreStop:
		s.Checkpoint.PreStopDone = withEntry(s.Checkpoint.PreStopDone, key.ID, true)
		s.checkpointNow()
		return
	case podstate.PullImage:
		// Only the latest pull is kept, so an image that is changed back is asked for again.
		maps.DeleteFunc(s.Done, func(done podstate.ActionKey, _ bool) bool { return sameKindAndContainer(done) })
		s.pulled[key.Container] = result.Pulled
	case podstate.StopSandbox:
		// The sandbox may have died in a reboot, which takes the pod's cgroup too.
		delete(s.Done, podstate.ActionKey{Kind: podstate.PrepareResources})
	}
	s.Done[key] = true
}

func (s *state) actionFailed(key podstate.ActionKey, err error) {
	if rejection, is := errors.AsType[*cm.Rejection](err); is && key.Kind == podstate.PrepareResources {
		s.terminate(podstate.Termination{Cause: podstate.Rejected, Reason: rejection.Reason, Message: rejection.Message, Deadline: time.Now()})
		return
	}
	// A pod that has had a sandbox keeps waiting: a reboot must not fail it.
	if full, is := errors.AsType[*volumemanager.AttachLimitError](err); is && len(s.Observed.Sandboxes) == 0 && len(s.Observed.Instances) == 0 {
		s.terminate(podstate.Termination{Cause: podstate.Rejected, Reason: "VolumeAttachmentLimitExceeded", Message: full.Error(), Deadline: time.Now()})
		return
	}
	if hook, is := errors.AsType[*actions.PostStartError](err); is {
		s.kill(hook.ContainerID, podstate.Kill{Reason: "failed its postStart hook", PostStartFailed: true, Deadline: time.Now().Add(podstate.GracePeriod(s.spec))})
		return
	}
	before := s.Failures[key]
	failure := podstate.Failure{Wait: podstate.Wait{Reason: podstate.ContainerCreating, Message: err.Error()}, Count: before.Count + 1, At: time.Now()}
	if named, is := errors.AsType[*podstate.WaitError](err); is {
		failure.Reason = cmp.Or(named.Reason, failure.Reason)
	}
	policy := backoff.Policy{Initial: 250 * time.Millisecond, Max: 10 * time.Second}
	if failure.Reason == podstate.ErrImagePull { // The kubelet's ImagePullBackOff, which registries' rate limits expect.
		policy = backoff.Policy{Initial: 10 * time.Second, Max: 5 * time.Minute}
	}
	failure.RetryAt = failure.At.Add(policy.Delay(failure.Count))
	s.Failures[key] = failure
	if failure.Message != before.Message {
		klog.FromContext(s.ctx).Error(err, "Action failed; trying again", "action", key.Kind, "containerName", key.Container)
	}
}
