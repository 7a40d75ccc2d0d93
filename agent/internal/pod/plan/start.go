package plan

import (
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"deckhand/agent/internal/podstate"
)

// NetworkNotReady is the reason of a pod that waits for the pod network.
const NetworkNotReady = "NetworkNotReady"

// syncActivePod plans for an admitted pod that is not terminating.
func (p *planner) syncActivePod() {
	p.decideKills()
	p.stopContainers()
	p.removeOldInstances()
	if p.sandbox == nil || p.anySupersededAlive() {
		p.createSandbox()
		p.prefetchImages()
		return
	}
	if p.ResizeDue || p.inFlight(podstate.ApplyResize, "") != nil {
		p.add(podstate.Action{ActionKey: podstate.ActionKey{Kind: podstate.ApplyResize}, Reason: "its resources were changed"})
	}
	if initialized := p.startInitContainers(); initialized {
		p.startAppContainers()
	} else {
		p.prefetchImages()
	}
	for _, c := range p.containers {
		if c.Role == podstate.Ephemeral && !p.exitedForGood(c) {
			p.startContainer(c, true)
		}
	}
}

// superseded reports whether an instance belongs to an earlier sandbox, or
// precedes the last restart of all containers.
func (p *planner) superseded(instance *podstate.Instance) bool {
	if !p.inSandbox(instance) {
		return true
	}
	c, _ := podstate.ContainerNamed(p.Pod, instance.Name)
	return instance.RestartAllCount < p.restartAllCount && c.Role != podstate.Ephemeral
}

func (p *planner) anySupersededAlive() bool {
	return slices.ContainsFunc(p.Observed.Instances, func(instance podstate.Instance) bool {
		return instance.Alive() && p.superseded(&instance)
	})
}

// ensurePrerequisites plans what must precede a sandbox or a container, and
// reports whether all of it is done. It is called only when something is about
// to start, so an adopted pod that keeps running needs none of it.
func (p *planner) ensurePrerequisites() (done bool) {
	mounted := p.ensure(podstate.ActionKey{Kind: podstate.MountVolumes}, "containers are about to start")
	prepared := p.ensure(podstate.ActionKey{Kind: podstate.PrepareResources}, "containers are about to start")
	return mounted && prepared
}

// createSandbox plans a new sandbox, once the earlier ones and their containers have stopped.
func (p *planner) createSandbox() {
	if running := p.inFlight(podstate.RunSandbox, ""); running != nil {
		p.plan.Actions = append(p.plan.Actions, *running)
		p.explainPodWait(running.ActionKey)
		return
	}
	if p.Observed.AnyAlive() || p.creating() || p.sandbox != nil {
		return
	}
	if stopped := p.ensureSandboxesStopped(p.Observed.Sandboxes, "it is not ready"); !stopped {
		return
	}
	if !p.Pod.Spec.HostNetwork && p.Node.NetworkError != "" {
		p.setWait("", NetworkNotReady, "network is not ready: "+p.Node.NetworkError)
		return
	}
	if done := p.ensurePrerequisites(); !done {
		return
	}
	action := podstate.Action{ActionKey: podstate.ActionKey{Kind: podstate.RunSandbox}, Reason: "the pod has none"}
	if len(p.Observed.Sandboxes) > 0 {
		// Each attempt waits a second longer, up to ten, unless the clock has gone back.
		last := p.Observed.Sandboxes[0]
		delay := time.Duration(min(last.Attempt, 10)) * time.Second
		if !last.CreatedAt.After(p.Now) && !p.dueOrWake(last.CreatedAt.Add(delay)) {
			p.setWait("", podstate.ContainerCreating, "its sandbox keeps dying, or gets no address from the network plugin")
			return
		}
		action.Attempt = last.Attempt + 1
		action.Reason = "the last one died"
	}
	p.add(action)
	p.explainPodWait(action.ActionKey)
}

// prefetchImages pulls the images of containers that cannot start yet, and does
// not retry a failure. With imagePullPolicy Always a tag must be resolved when
// its container starts, so such an image is pulled early only if no init
// container has to run first.
func (p *planner) prefetchImages() {
	for i, c := range p.containers {
		startsFirst := i == 0 || len(p.Pod.Spec.InitContainers) == 0
		pull := pullKey(c)
		_, failed := p.Failures[pull]
		planned := slices.ContainsFunc(p.plan.Actions, func(a podstate.Action) bool { return a.Container == c.Name })
		if !failed && !planned && !p.Done[pull] && p.Observed.Latest(c.Name) == nil && (startsFirst || c.ImagePullPolicy != v1.PullAlways) {
			p.add(podstate.Action{ActionKey: pull, Reason: "it will be needed"})
		}
	}
}

func pullKey(c podstate.Container) podstate.ActionKey {
	return podstate.ActionKey{Kind: podstate.PullImage, Container: c.Name, Image: c.Image}
}

// startInitContainers runs init containers one after the other, and keeps
// sidecars running. It reports whether app containers may start.
func (p *planner) startInitContainers() (initialized bool) {
	for _, c := range p.containers[:len(p.Pod.Spec.InitContainers)] {
		done := p.initDone(c)
		sidecarNeeded := c.Role == podstate.Sidecar && (!p.appsAreEnding() || p.inFlight(podstate.StartContainer, c.Name) != nil)
		if sidecarNeeded || c.Role != podstate.Sidecar && !done && !p.initFailedForGood(c) {
			p.startContainer(c, true)
		}
		if !done {
			return false
		}
	}
	return true
}

// appsAreEnding reports whether every app container has exited for good, or is being
// killed with no restart to follow. The pod is then about to finish, and like a
// terminating pod it restarts no sidecar.
func (p *planner) appsAreEnding() bool {
	for _, c := range p.containers {
		if c.Role != podstate.App || p.exitedForGood(c) {
			continue
		}
		instance := p.currentInstance(c)
		if instance == nil || !instance.Alive() || RestartPolicy(p.Pod, c) != v1.RestartPolicyNever || len(c.RestartPolicyRules) > 0 {
			return false
		}
		if kill, killed := p.Checkpoint.Kills[instance.ID]; !killed || kill.Restart {
			return false
		}
	}
	return true
}

// startAppContainers starts app containers in the order of the spec, because
// users rely on a postStart hook to hold back the containers after it. A
// container whose start has failed holds back no other, and a restart waits
// for no other.
func (p *planner) startAppContainers() {
	earlierStarting := false
	for _, c := range p.containers {
		if c.Role != podstate.App || p.exitedForGood(c) && p.inFlight(podstate.StartContainer, c.Name) == nil {
			continue
		}
		isRestart := p.currentInstance(c) != nil
		if starting := p.startContainer(c, isRestart || !earlierStarting); starting {
			earlierStarting = true
		}
	}
}

// startContainer plans a container's next start, if it needs one. Unless
// mayStart is set, it plans only the prerequisites and the image's pull. It
// reports whether a start is under way and has not failed so far.
func (p *planner) startContainer(c podstate.Container, mayStart bool) (starting bool) {
	if running := p.inFlight(podstate.StartContainer, c.Name); running != nil {
		p.plan.Actions = append(p.plan.Actions, *running)
		p.explainContainerWait(running.ActionKey)
		return !p.hasFailed(running.ActionKey)
	}
	start := podstate.Action{
		ActionKey: podstate.ActionKey{Kind: podstate.StartContainer, Container: c.Name, Image: c.Image},
		Reason:    "it has not run yet", SandboxID: p.sandbox.ID, RestartAllCount: p.restartAllCount,
	}
	switch last := p.Observed.Latest(c.Name); {
	case last == nil:
	case p.awaitsPostStart(c):
		start.ID, start.Attempt, start.PostStartOnly = last.ID, uint32(last.Attempt), true
		start.Reason = "it runs, but its postStart hook has not finished"
		p.add(start)
		return true
	case slices.ContainsFunc(p.Observed.Instances, func(i podstate.Instance) bool { return i.Name == c.Name && i.Alive() }):
		return false
	case last.State == podstate.Created:
		return p.startCreatedInstance(c, last, start)
	case p.backingOff(c, last), p.mayHaveDiedWithSandbox(last):
		return false
	default:
		start.Attempt = uint32(last.Attempt) + 1
		start.Reason = p.whyExited(last)
		if !p.exemptFromBackOff(c, last) {
			start.BackOffCount = p.backOffCount(c, last) + 1
		}
	}
	prerequisitesDone := p.ensurePrerequisites()
	if pull := pullKey(c); !p.Done[pull] {
		p.add(podstate.Action{ActionKey: pull, Reason: "the container is about to start"})
		p.explainContainerWait(start.ActionKey)
		p.explainContainerWait(pull)
		_, startFailed := p.Failures[start.ActionKey]
		return !p.hasFailed(pull) && !startFailed
	}
	if prerequisitesDone && mayStart {
		p.add(start)
	}
	p.explainContainerWait(start.ActionKey)
	return !p.hasFailed(start.ActionKey)
}

// startCreatedInstance plans for an instance that was created and has not
// started, as when the agent was restarted between the two calls.
func (p *planner) startCreatedInstance(c podstate.Container, created *podstate.Instance, start podstate.Action) (starting bool) {
	if !p.inSandbox(created) {
		return true // removeOldInstances removes it, which frees its attempt number.
	}
	if created.StartInterrupted && !p.restartsOn(c, podstate.StartErrorCode) {
		// It must not run twice. Once removed, it counts as a start that failed.
		remove := podstate.ActionKey{Kind: podstate.RemoveContainer, Container: c.Name, ID: created.ID}
		p.add(podstate.Action{ActionKey: remove, Reason: "its start was cut off, and it may have run"})
		return true
	}
	// The runtime may be starting it at this moment, so it is never replaced.
	start.ID = created.ID
	start.Attempt = uint32(created.Attempt)
	start.Reason = "it was created but not started"
	p.add(start)
	p.explainContainerWait(start.ActionKey)
	return !p.hasFailed(start.ActionKey)
}

func (p *planner) whyExited(exited *podstate.Instance) string {
	if kill, killed := p.Checkpoint.Kills[exited.ID]; killed {
		return "it " + kill.Reason
	}
	return fmt.Sprintf("it exited with code %d (%s)", exited.ExitCode, exited.Reason)
}

// mayHaveDiedWithSandbox is true for a second after a SIGKILL that neither the
// agent nor the OOM killer sent. When a shim dies, the runtime may report the
// container's exit before the sandbox's. A start in that sandbox would fail,
// and count as a restart.
func (p *planner) mayHaveDiedWithSandbox(last *podstate.Instance) bool {
	_, killed := p.Checkpoint.Kills[last.ID]
	unexplained := last.ExitCode == 137 && last.Reason != "OOMKilled" && !killed && p.inSandbox(last)
	return unexplained && !last.FinishedAt.After(p.Now) && !p.dueOrWake(last.FinishedAt.Add(time.Second))
}

// hasFailed reports whether an action's last try ended in an error.
func (p *planner) hasFailed(key podstate.ActionKey) bool { return p.Failures[key].Count > 0 }

// explainContainerWait makes an action's last error, or else what holds it up,
// its container's waiting reason and message.
func (p *planner) explainContainerWait(key podstate.ActionKey) {
	if !p.hasFailed(key) {
		if cause := p.Progress[key]; cause != "" {
			p.setWait(key.Container, podstate.ContainerCreating, cause)
		}
		return
	}
	// Some tools look for ErrImagePull and others for ImagePullBackOff, so each
	// back-off shows the first for a while and then the second.
	failure := p.Failures[key]
	showsErrorFor := min(failure.RetryAt.Sub(failure.At)/2, 15*time.Second)
	if failure.Reason == podstate.ErrImagePull && p.dueOrWake(failure.At.Add(showsErrorFor)) {
		failure.Wait = podstate.Wait{
			Reason:  podstate.ImagePullBackOff,
			Message: fmt.Sprintf("Back-off pulling image %q: %s", key.Image, failure.Message),
		}
	}
	p.setWait(key.Container, failure.Reason, failure.Message)
}
