package plan

import (
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"deckhand/agent/internal/podstate"
)

// messageBudget is the bytes that the termination messages of a pod's containers share equally.
const messageBudget = 12 << 10

func (p *planner) containerStatus(c podstate.Container) v1.ContainerStatus {
	status := v1.ContainerStatus{Name: c.Name, Image: c.Image, Started: new(false), VolumeMounts: p.mountStatuses(c)}
	instance := p.Observed.LatestStarted(c.Name)
	if instance == nil {
		status.State = p.stateBeforeFirstStart(c)
	} else {
		p.describeInstance(&status, c, instance)
	}
	before := podstate.ContainerStatus(p.Previous, c.Name)
	removed := instance == nil || instance.Gone
	if c.Role == podstate.Init && !status.Ready && removed && (p.laterContainerExists(c) || reportedSuccess(before, status)) {
		status.Ready, status.State = true, v1.ContainerState{Terminated: &v1.ContainerStateTerminated{
			Reason: "Completed", Message: "Unable to get init container status, since it was removed; a later container has started, so it had succeeded",
		}}
	}
	if c.Lifecycle != nil && instance != nil && !instance.IgnoresStopSignal(c.Container) {
		status.StopSignal = c.Lifecycle.StopSignal
	}
	// The API server refuses a status in which a container leaves "terminated"
	// against its pod's policy, as an init container does in a new sandbox.
	if before != nil && before.State.Terminated != nil && status.State.Terminated == nil && !p.mayLeaveTerminated(c, before.State.Terminated.ExitCode) {
		return *before
	}
	return status
}

// reportedSuccess reports whether both statuses tell of the end of one run, and the earlier one called it a success.
func reportedSuccess(before *v1.ContainerStatus, now v1.ContainerStatus) bool {
	return before != nil && before.RestartCount == now.RestartCount && now.State.Terminated != nil &&
		before.State.Terminated != nil && before.State.Terminated.ExitCode == 0
}

func (p *planner) mayLeaveTerminated(c podstate.Container, exitCode int32) bool {
	alwaysPod := p.Pod.Spec.RestartPolicy == v1.RestartPolicyAlways && c.Role != podstate.Ephemeral
	return alwaysPod || p.restartAllCount > 0 || p.restartsOn(c, exitCode)
}

func (p *planner) describeInstance(status *v1.ContainerStatus, c podstate.Container, instance *podstate.Instance) {
	status.ContainerID, status.RestartCount = p.containerID(instance), instance.Attempt
	if before := podstate.ContainerStatus(p.Previous, c.Name); before != nil { // A kubelet's count may be ahead of the runtime's.
		status.RestartCount = max(status.RestartCount, before.RestartCount)
	}
	status.ImageID, status.User = instance.ImageRef, instance.User
	if instance.Image != "" {
		status.Image = instance.Image
	}
	if before := p.Observed.Before(instance); before != nil {
		status.LastTerminationState = p.terminated(before)
	}
	wait, waits := p.plan.Waits[c.Name]
	switch {
	case instance.State == podstate.Running && p.inPostStart(c):
		status.State = waiting(podstate.ContainerCreating, "its postStart hook is running")
	case instance.State == podstate.Running && p.Checkpoint.Kills[instance.ID].PostStartFailed:
		status.State = waiting("PostStartHookError", "its postStart hook failed, so it is being stopped")
	case instance.State == podstate.Running:
		result := p.probeResult(c, instance)
		status.State.Running = &v1.ContainerStateRunning{StartedAt: apiTime(instance.StartedAt)}
		status.Started = &result.Started
		status.Ready = result.Ready && (c.Role == podstate.App || c.Role == podstate.Sidecar)
	case instance.State == podstate.Unknown:
		status.State = waiting("ContainerStatusUnknown", "the runtime does not know whether it runs")
	case p.Checkpoint.Termination == nil && waits:
		status.State, status.LastTerminationState = waiting(wait.Reason, wait.Message), p.terminated(instance)
	case p.Checkpoint.Termination == nil && p.shouldRestart(c, instance) && (p.plan.Waits[""].Message != "" || !p.restartsOn(c, instance.ExitCode)):
		status.State, status.LastTerminationState = waiting(podstate.ContainerCreating, p.plan.Waits[""].Message), p.terminated(instance)
	default:
		status.State = p.terminated(instance)
		status.Ready = c.Role == podstate.Init && instance.ExitCode == 0
	}
}

func (p *planner) stateBeforeFirstStart(c podstate.Container) v1.ContainerState {
	if p.terminal() && p.initialized() && c.Role != podstate.Ephemeral {
		return v1.ContainerState{Terminated: &v1.ContainerStateTerminated{
			ExitCode: 137, Reason: "ContainerStatusUnknown", Message: "The pod ended before the container was started",
		}}
	}
	if wait, waits := p.plan.Waits[c.Name]; waits {
		return waiting(wait.Reason, wait.Message)
	}
	if len(p.Pod.Spec.InitContainers) > 0 {
		return waiting(podstate.PodInitializing, p.plan.Waits[""].Message)
	}
	return waiting(podstate.ContainerCreating, p.plan.Waits[""].Message)
}

func waiting(reason, message string) v1.ContainerState {
	return v1.ContainerState{Waiting: &v1.ContainerStateWaiting{Reason: reason, Message: truncate(message, 4096)}}
}

func (p *planner) terminated(instance *podstate.Instance) v1.ContainerState {
	return v1.ContainerState{Terminated: &v1.ContainerStateTerminated{
		ExitCode: instance.ExitCode, Reason: instance.Reason, Message: truncate(instance.Message, messageBudget/len(p.containers)),
		StartedAt: apiTime(instance.StartedAt), FinishedAt: apiTime(instance.FinishedAt), ContainerID: p.containerID(instance),
	}}
}

// truncate shortens text to a number of bytes, and leaves only what JSON can carry.
func truncate(text string, limit int) string {
	return strings.ToValidUTF8(text[:min(len(text), limit)], "?")
}

func (p *planner) containerID(instance *podstate.Instance) string {
	if instance.ID == "" {
		return ""
	}
	return p.Node.Runtime + "://" + instance.ID
}

func (p *planner) mountStatuses(c podstate.Container) []v1.VolumeMountStatus {
	var statuses []v1.VolumeMountStatus
	for _, mount := range c.VolumeMounts {
		status := v1.VolumeMountStatus{Name: mount.Name, MountPath: mount.MountPath, ReadOnly: mount.ReadOnly}
		if mount.ReadOnly {
			mode := ptr.Deref(mount.RecursiveReadOnly, v1.RecursiveReadOnlyDisabled)
			if mode == v1.RecursiveReadOnlyIfPossible {
				mode = v1.RecursiveReadOnlyDisabled
				if p.Node.RecursiveReadOnly {
					mode = v1.RecursiveReadOnlyEnabled
				}
			}
			status.RecursiveReadOnly = &mode
		}
		statuses = append(statuses, status)
	}
	return statuses
}
