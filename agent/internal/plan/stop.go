package plan

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"deckhand/agent/internal/podstate"
)

// condemn decides which live containers of a continuing pod must stop.
func (p *planner) condemn() {
	for i := range p.Seen.Runs {
		run := &p.Seen.Runs[i]
		if _, decided := p.Memory.Stops[run.ID]; decided || !run.Alive() {
			continue
		}
		if stop, must := p.reasonToStop(run); must {
			if p.plan.Condemn == nil {
				p.plan.Condemn = map[string]podstate.Stop{}
			}
			p.plan.Condemn[run.ID] = stop
		}
	}
}

func (p *planner) reasonToStop(run *podstate.Run) (podstate.Stop, bool) {
	stop := podstate.Stop{Deadline: p.Now.Add(podstate.GracePeriod(p.Pod))}
	c, known := podstate.ContainerNamed(p.Pod, run.Name)
	if !known {
		// An API server that is behind may not show an ephemeral container yet.
		stop.Why = "lost its sandbox"
		return stop, p.sandbox == nil || run.SandboxID != p.sandbox.ID
	}
	stop.Restart = p.policy(c) != v1.RestartPolicyNever
	switch failed := p.Memory.Verdicts[run.ID].Failed; {
	case p.sandbox == nil || run.SandboxID != p.sandbox.ID:
		stop.Why = "lost its sandbox"
	case p.leftOver(run):
		stop.Why, stop.Deadline = "is restarted with all the pod's containers", p.Now
	case run.State == podstate.Unknown:
		stop.Why = "is in an unknown state" // It may be alive: never run two copies.
	case run != p.Seen.Latest(run.Name):
		stop.Why, stop.Restart = "has been replaced", false
	case outdated(c, run) && (c.Role == podstate.App || c.Role == podstate.Sidecar):
		stop.Why, stop.Restart, stop.Planned = "has a new image", true, true
	case slices.Contains(p.ResizeRestarts, run.ID) && p.inFlight(podstate.StartContainer, c.Name) == nil:
		stop.Why, stop.Restart, stop.Planned = "is resized by a restart", true, true
	case failed != "":
		stop.Why = "failed " + failed + " probe"
		probe := c.LivenessProbe
		if failed == "startup" {
			probe = c.StartupProbe
		}
		if probe != nil && probe.TerminationGracePeriodSeconds != nil {
			stop.Deadline = p.Now.Add(podstate.Seconds(*probe.TerminationGracePeriodSeconds))
		}
	default:
		return stop, false
	}
	return stop, true
}

// stopDue returns when a run's SIGKILL is due and why, if it is to stop.
func (p *planner) stopDue(run *podstate.Run) (deadline time.Time, why string, stopping bool) {
	stop, stopping := p.Memory.Stops[run.ID]
	if end := p.Memory.Ending; end != nil && (!stopping || end.Deadline.Before(stop.Deadline)) {
		return end.Deadline, "the pod is " + string(end.Cause), true
	}
	return stop.Deadline, "it " + stop.Why, stopping
}

// stopContainers takes each container that is to stop through its preStop hook
// and its stop signal. The hook's time comes off the grace period.
func (p *planner) stopContainers() {
	for i := range p.Seen.Runs {
		run := &p.Seen.Runs[i]
		deadline, why, stopping := p.stopDue(run)
		if !stopping || !run.Alive() {
			continue
		}
		c, known := podstate.ContainerNamed(p.Pod, run.Name)
		hook := podstate.Step{Verb: podstate.RunPreStop, Container: run.Name, ID: run.ID}
		hasHook := known && c.Lifecycle != nil && c.Lifecycle.PreStop != nil && run.State == podstate.Running
		switch {
		case hasHook && !p.Done[hook] && !p.due(deadline):
			p.do(podstate.Action{Step: hook, Why: why})
			p.wait(run.Name, string(hook.Verb), "its preStop hook is running")
		case known && c.Role == podstate.Sidecar && p.laterStopping(c) && !p.due(deadline):
			p.wait(run.Name, string(podstate.StopContainer), "a sidecar stops after the containers that follow it")
		default:
			step := podstate.Step{Verb: podstate.StopContainer, Container: run.Name, ID: run.ID, Deadline: deadline}
			p.do(podstate.Action{Step: step, Why: why})
			p.explain(step)
		}
	}
}

// laterStopping reports whether a sidecar, stopping with its whole pod, still
// serves a container that started after it.
func (p *planner) laterStopping(sidecar podstate.Container) bool {
	if p.Memory.Ending == nil && p.sandbox != nil {
		return false
	}
	later := false
	for _, c := range p.containers {
		if run := p.Seen.Latest(c.Name); later && c.Role != podstate.Ephemeral && run != nil && run.Alive() {
			return true
		}
		later = later || c.Name == sidecar.Name
	}
	return false
}

// stopSandboxes reports whether all are stopped. One that is not ready must be
// stopped too: it holds its address until then.
func (p *planner) stopSandboxes(sandboxes []podstate.Sandbox, why string) bool {
	all := true
	for _, sandbox := range sandboxes {
		all = p.need(podstate.Step{Verb: podstate.StopSandbox, ID: sandbox.ID}, why) && all
	}
	return all
}

// collect removes old runs, and old sandboxes that hold no run worth keeping.
// The newest sandbox always stays, since it carries the count of attempts.
func (p *planner) collect() {
	dead, inUse := map[string]int{}, map[string]bool{}
	evicted := p.Memory.Ending != nil && p.Memory.Ending.Reason == podstate.Evicted
	for _, run := range p.Seen.Runs {
		if run.Gone {
			continue
		}
		inUse[run.SandboxID] = true
		step := podstate.Step{Verb: podstate.RemoveContainer, Container: run.Name, ID: run.ID}
		switch run.State {
		case podstate.Exited:
			if dead[run.Name]++; dead[run.Name] > max(p.Node.DeadKept, 1) {
				p.do(podstate.Action{Step: step, Why: "a newer run has ended"})
			} else if evicted || slices.Contains(p.Discarded, run.ID) {
				p.do(podstate.Action{Step: step, Why: "the node needs the space"})
			}
		case podstate.Created:
			housed := slices.ContainsFunc(p.Seen.Sandboxes, func(s podstate.Sandbox) bool { return s.ID == run.SandboxID })
			if !housed || p.Done[podstate.Step{Verb: podstate.StopSandbox, ID: run.SandboxID}] {
				p.do(podstate.Action{Step: step, Why: "its sandbox stopped before it started"})
			}
		}
	}
	if len(p.Seen.Sandboxes) < 2 || p.anyLeftOver() {
		return
	}
	for i, sandbox := range p.Seen.Sandboxes[1:] {
		if p.stopSandboxes(p.Seen.Sandboxes[i+1:i+2], "it has been replaced") && !inUse[sandbox.ID] {
			p.do(podstate.Action{Step: podstate.Step{Verb: podstate.RemoveSandbox, ID: sandbox.ID}, Why: "it has been replaced"})
		}
	}
}

// windDown plans for a pod that has an ending. Each step waits for the one
// before, so nothing is taken from under a process that may still run.
func (p *planner) windDown() {
	why := "the pod is " + string(p.Memory.Ending.Cause)
	p.plan.Stage = podstate.Stopping
	p.stopContainers()
	if p.Seen.AnyAlive() || p.creating() || !p.stopSandboxes(p.Seen.Sandboxes, why) {
		return
	}
	// Work that was cancelled may be taking something at this moment.
	if slices.ContainsFunc(p.InFlight, func(a podstate.Action) bool {
		return a.Verb == podstate.PrepareResources || a.Verb == podstate.ApplyResize || a.Verb == podstate.MountVolumes
	}) {
		return
	}
	unmounted := p.need(podstate.Step{Verb: podstate.UnmountVolumes}, why)
	if !p.need(podstate.Step{Verb: podstate.ReleaseResources}, why) {
		return
	}
	p.plan.Stage = podstate.Stopped
	p.plan.Deletable = unmounted
	if !unmounted {
		return
	}
	if !p.Unwanted {
		p.need(podstate.Step{Verb: podstate.RemoveCgroup}, why)
		p.collect()
		return
	}
	p.purge(why)
}

// purge removes all that is left of a pod that its source no longer wants.
func (p *planner) purge(why string) {
	for _, sandbox := range p.Seen.Sandboxes {
		p.do(podstate.Action{Step: podstate.Step{Verb: podstate.RemoveSandbox, ID: sandbox.ID}, Why: why})
	}
	if len(p.Seen.Sandboxes) > 0 {
		return // Their containers go with them.
	}
	empty := true
	for _, run := range p.Seen.Runs {
		if !run.Gone {
			empty = false
			p.do(podstate.Action{Step: podstate.Step{Verb: podstate.RemoveContainer, Container: run.Name, ID: run.ID}, Why: why})
		}
	}
	cgroupGone := empty && p.need(podstate.Step{Verb: podstate.RemoveCgroup}, why)
	if empty && p.need(podstate.Step{Verb: podstate.RemoveFiles}, why) && cgroupGone {
		p.plan.Stage = podstate.Removed
	}
}
