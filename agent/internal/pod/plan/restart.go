package plan

import (
	"slices"

	v1 "k8s.io/api/core/v1"

	"deckhand/agent/internal/podstate"
)

// specChanged reports whether an instance was created from another image than
// the spec has now. An instance with no hash counts as unchanged.
func specChanged(c podstate.Container, instance *podstate.Instance) bool {
	return instance.Hash != "" && instance.Hash != podstate.ContainerHash(c.Container)
}

// RestartPolicy returns the restart policy that holds for a container of a pod.
func RestartPolicy(pod *v1.Pod, c podstate.Container) v1.RestartPolicy {
	switch {
	case c.Role == podstate.Ephemeral:
		return v1.RestartPolicyNever
	case c.RestartPolicy != nil:
		return v1.RestartPolicy(*c.RestartPolicy)
	case c.Role == podstate.Init && pod.Spec.RestartPolicy != v1.RestartPolicyNever:
		return v1.RestartPolicyOnFailure
	}
	return pod.Spec.RestartPolicy
}

// matchRestartRule returns the action of the first of a container's
// restartPolicyRules that an exit code matches, or "".
func matchRestartRule(c podstate.Container, exitCode int32) v1.ContainerRestartRuleAction {
	for _, rule := range c.RestartPolicyRules {
		if on := rule.ExitCodes; on != nil &&
			slices.Contains(on.Values, exitCode) == (on.Operator == v1.ContainerRestartRuleOnExitCodesOpIn) {
			return rule.Action
		}
	}
	return ""
}

// restartsOn reports whether the spec restarts a container after an exit code.
func (p *planner) restartsOn(c podstate.Container, exitCode int32) bool {
	if matchRestartRule(c, exitCode) != "" {
		return true
	}
	policy := RestartPolicy(p.Pod, c)
	return policy == v1.RestartPolicyAlways || policy == v1.RestartPolicyOnFailure && exitCode != 0
}

// shouldRestart reports whether an exited instance is followed by another. It
// is the kubelet's ShouldContainerBeRestarted. One that was killed with
// Kill.Restart set, as for a failed probe, restarts whatever its exit code.
func (p *planner) shouldRestart(c podstate.Container, exited *podstate.Instance) bool {
	if c.Role == podstate.Ephemeral {
		return false
	}
	return p.Checkpoint.Kills[exited.ID].Restart || exited.RestartAllCount < p.restartAllCount || p.restartsOn(c, exited.ExitCode)
}

// countRestartAlls counts how often a RestartAllContainers rule has matched. It
// reads the instances alone, so that a restart of the agent cannot lose a match.
func (p *planner) countRestartAlls() int {
	count := 0
	for _, c := range p.containers {
		latest := p.Observed.Latest(c.Name)
		if latest == nil {
			continue
		}
		count = max(count, latest.RestartAllCount)
		if latest.State == podstate.Exited && matchRestartRule(c, latest.ExitCode) == v1.ContainerRestartRuleActionRestartAllContainers {
			count = max(count, latest.RestartAllCount+1)
		}
	}
	return count
}

// currentInstance returns a container's latest instance. It returns nil if that
// belongs to an earlier sandbox, or precedes the last restart of all containers.
func (p *planner) currentInstance(c podstate.Container) *podstate.Instance {
	latest := p.Observed.Latest(c.Name)
	if latest == nil || !p.inSandbox(latest) || latest.RestartAllCount < p.restartAllCount {
		return nil
	}
	return latest
}

// inSandbox reports whether an instance belongs to the pod's usable sandbox.
func (p *planner) inSandbox(instance *podstate.Instance) bool {
	return p.sandbox != nil && instance.SandboxID == p.sandbox.ID
}

// exitedForGood reports whether a container has exited and will not be restarted.
func (p *planner) exitedForGood(c podstate.Container) bool {
	latest := p.Observed.Latest(c.Name)
	return latest != nil && latest.State == podstate.Exited && !p.shouldRestart(c, latest)
}

// initFailedForGood reports whether a container is an init container whose failure fails the pod.
func (p *planner) initFailedForGood(c podstate.Container) bool {
	return c.Role == podstate.Init && p.exitedForGood(c) && p.Observed.Latest(c.Name).ExitCode != 0 && !p.laterContainerExists(c)
}

// finished reports whether the pod has nothing left to run but sidecars.
func (p *planner) finished() bool {
	if p.inFlight(podstate.RunSandbox, "") != nil {
		return false
	}
	allAppsExited := true
	var anyRan, anyAppGoesOn bool
	for _, c := range p.containers {
		if (c.Role == podstate.App || c.Role == podstate.Init) && p.inFlight(podstate.StartContainer, c.Name) != nil {
			return false
		}
		ran := p.Observed.LatestStarted(c.Name) != nil
		anyRan = anyRan || ran && c.Role != podstate.Ephemeral
		switch c.Role {
		case podstate.Init:
			if p.initFailedForGood(c) {
				return true
			}
		case podstate.App:
			allAppsExited = allAppsExited && p.exitedForGood(c)
			anyAppGoesOn = anyAppGoesOn || ran && !p.exitedForGood(c)
		}
	}
	// A new sandbox would run the init containers again, which Never forbids.
	lostSandboxForGood := p.Pod.Spec.RestartPolicy == v1.RestartPolicyNever && p.sandbox == nil &&
		anyRan && !anyAppGoesOn && !p.Observed.AnyAlive()
	return allAppsExited || lostSandboxForGood
}

// laterContainerExists reports whether a container that follows c in the spec
// has an instance in this sandbox. If so, initialization has moved beyond c,
// even if c's own instance has been removed since.
func (p *planner) laterContainerExists(c podstate.Container) bool {
	at := slices.IndexFunc(p.containers, func(other podstate.Container) bool { return other.Name == c.Name })
	return slices.ContainsFunc(p.containers[at+1:], func(later podstate.Container) bool {
		return later.Role != podstate.Ephemeral && p.currentInstance(later) != nil
	})
}

// initDone reports whether an init container or a sidecar lets the next container start.
func (p *planner) initDone(c podstate.Container) bool {
	if p.laterContainerExists(c) {
		return true
	}
	instance := p.currentInstance(c)
	if instance == nil {
		return false
	}
	if c.Role == podstate.Sidecar {
		return p.probeResult(c, instance).Started
	}
	return instance.State == podstate.Exited && instance.ExitCode == 0 && !p.Checkpoint.Kills[instance.ID].Restart
}

// inPostStart reports whether a container's postStart hook has yet to return.
func (p *planner) inPostStart(c podstate.Container) bool {
	return c.HasPostStart() && p.inFlight(podstate.StartContainer, c.Name) != nil || p.awaitsPostStart(c)
}

// awaitsPostStart reports whether a container runs, and the checkpoint has its postStart hook as pending.
func (p *planner) awaitsPostStart(c podstate.Container) bool {
	latest := p.Observed.Latest(c.Name)
	return c.HasPostStart() && latest != nil && latest.State == podstate.Running && p.Checkpoint.AwaitsPostStart(latest.ID)
}

// probeResult returns whether an instance counts as started and as ready. A
// probe that the container does not have counts as passed.
func (p *planner) probeResult(c podstate.Container, instance *podstate.Instance) podstate.ProbeResult {
	if instance.State != podstate.Running || p.inPostStart(c) || p.Checkpoint.Kills[instance.ID].PostStartFailed {
		return podstate.ProbeResult{}
	}
	result := p.Checkpoint.ProbeResults[instance.ID]
	result.Started = result.Started || c.StartupProbe == nil
	result.Ready = result.Started && (result.Ready || c.ReadinessProbe == nil)
	return result
}
