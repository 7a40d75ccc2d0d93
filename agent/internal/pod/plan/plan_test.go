package plan

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"deckhand/agent/internal/podstate"
	"deckhand/internal/backoff"
)

var now = time.Unix(1_000_000, 0)

// An edit changes the input of a test, which begins as an admitted pod with one
// container, "app", whose sandbox, volumes, resources and images are all ready.
type edit func(*Input)

func input(edits ...edit) *Input {
	in := &Input{
		Pod:        &v1.Pod{Spec: v1.PodSpec{RestartPolicy: v1.RestartPolicyAlways, Containers: []v1.Container{{Name: "app", Image: "img"}}}},
		Observed:   podstate.Observation{Sandboxes: []podstate.Sandbox{{ID: "box", Ready: true, IPs: []string{"10.0.0.2"}}}},
		Checkpoint: podstate.Checkpoint{StartTime: now.Add(-time.Hour), Kills: map[string]podstate.Kill{}, ProbeResults: map[string]podstate.ProbeResult{}},
		Done:       map[podstate.ActionKey]bool{{Kind: podstate.MountVolumes}: true, {Kind: podstate.PrepareResources}: true},
		Failures:   map[podstate.ActionKey]podstate.Failure{}, Progress: map[podstate.ActionKey]string{},
		Admitted: true, Previous: &v1.PodStatus{}, Now: now,
		Node: Node{Runtime: "containerd", IPs: []string{"192.0.2.1"}, CrashLoopBackOff: backoff.Policy{Initial: 10 * time.Second, Max: 5 * time.Minute}},
	}
	for _, name := range []string{"app", "two", "init", "side"} {
		in.Done[podstate.ActionKey{Kind: podstate.PullImage, Container: name, Image: "img"}] = true
	}
	for _, change := range edits {
		change(in)
	}
	in.Observed.Sort()
	return in
}

func policy(p v1.RestartPolicy) edit { return func(in *Input) { in.Pod.Spec.RestartPolicy = p } }
func app(change func(*v1.Container)) edit {
	return func(in *Input) { change(&in.Pod.Spec.Containers[0]) }
}
func two(in *Input) {
	in.Pod.Spec.Containers = append(in.Pod.Spec.Containers, v1.Container{Name: "two", Image: "img"})
}
func withInit(in *Input) {
	in.Pod.Spec.InitContainers = append(in.Pod.Spec.InitContainers, v1.Container{Name: "init", Image: "img"})
}
func withSidecar(in *Input) {
	in.Pod.Spec.InitContainers = append(in.Pod.Spec.InitContainers, v1.Container{
		Name: "side", Image: "img", RestartPolicy: new(v1.ContainerRestartPolicyAlways), StartupProbe: &v1.Probe{},
	})
}
func noSandbox(in *Input)   { in.Observed.Sandboxes = nil }
func deadSandbox(in *Input) { in.Observed.Sandboxes[0].Ready = false }
func fresh(in *Input)       { clear(in.Done) }
func deleted(in *Input)     { in.Deleted = true }
func terminating(cause podstate.TerminationCause, in time.Duration) edit {
	return func(i *Input) { i.Checkpoint.Termination = &podstate.Termination{Cause: cause, Deadline: now.Add(in)} }
}
func done(kind podstate.ActionKind, container, id string) edit {
	return func(in *Input) { in.Done[podstate.ActionKey{Kind: kind, Container: container, ID: id}] = true }
}
func stoppedAndReleased(in *Input) {
	deadSandbox(in)
	done(podstate.StopSandbox, "", "box")(in)
	done(podstate.ReleaseResources, "", "")(in)
}
func inFlight(kind podstate.ActionKind, container string) edit {
	return func(in *Input) {
		in.InFlight = append(in.InFlight, podstate.Action{ActionKey: podstate.ActionKey{Kind: kind, Container: container, Image: "img"}})
	}
}
func probed(id string, v podstate.ProbeResult) edit {
	return func(in *Input) { in.Checkpoint.ProbeResults[id] = v }
}

// instance adds an instance whose id is its name and attempt, such as app0.
func instance(name string, state podstate.InstanceState, changes ...func(*podstate.Instance)) edit {
	return func(in *Input) {
		r := podstate.Instance{
			Name: name, SandboxID: "box", State: state, CreatedAt: now.Add(-time.Minute), StartedAt: now.Add(-time.Minute),
			Hash: podstate.ContainerHash(&v1.Container{Name: name, Image: "img"}),
		}
		for _, change := range changes {
			change(&r)
		}
		r.ID = fmt.Sprint(name, r.Attempt)
		in.Observed.Instances = append(in.Observed.Instances, r)
	}
}
func running(name string) edit { return instance(name, podstate.Running) }
func exited(name string, code int32, changes ...func(*podstate.Instance)) edit {
	return instance(name, podstate.Exited, append([]func(*podstate.Instance){func(r *podstate.Instance) { r.ExitCode, r.FinishedAt = code, now }}, changes...)...)
}
func attempt(n int) func(*podstate.Instance) {
	return func(r *podstate.Instance) { r.Attempt, r.BackOffCount = int32(n), n }
}

// describe prints a plan, after taking on its decisions as a worker does.
func describe(in *Input) string {
	var words []string
	plan := Next(in)
	for ; plan.Termination != nil || len(plan.Kills) > 0; plan = Next(in) {
		if plan.Termination != nil {
			in.Checkpoint.Termination, words = plan.Termination, append(words, "terminate "+string(plan.Termination.Cause))
		}
		for id, kill := range plan.Kills {
			in.Checkpoint.Kills[id], words = kill, append(words, fmt.Sprintf("kill %s restart=%t", id, kill.Restart))
		}
	}
	for _, a := range plan.Actions {
		word := string(a.Kind) + " " + a.ID
		if a.ID == "" {
			word += a.Container
		}
		if a.Attempt > 0 {
			word += fmt.Sprint("#", a.Attempt)
		}
		if !a.Deadline.IsZero() {
			word += " by " + a.Deadline.Sub(now).String()
		}
		words = append(words, strings.TrimSpace(word))
	}
	if !plan.WakeAt.IsZero() {
		words = append(words, "wake "+plan.WakeAt.Sub(now).String())
	}
	if plan.Stage >= podstate.Stopped {
		words = append(words, plan.Stage.String())
	}
	return strings.Join(words, ", ")
}

func TestNext(t *testing.T) {
	never, onFailure := policy(v1.RestartPolicyNever), policy(v1.RestartPolicyOnFailure)
	preStop := app(func(c *v1.Container) { c.Lifecycle = &v1.Lifecycle{PreStop: &v1.LifecycleHandler{}} })
	rule := func(action v1.ContainerRestartRuleAction) edit {
		return app(func(c *v1.Container) {
			c.RestartPolicy = new(v1.ContainerRestartPolicyNever)
			c.RestartPolicyRules = []v1.ContainerRestartRule{{Action: action, ExitCodes: &v1.ContainerRestartRuleOnExitCodes{
				Operator: v1.ContainerRestartRuleOnExitCodesOpIn, Values: []int32{42}}}}
		})
	}
	pullFailed := func(in *Input) {
		key := podstate.ActionKey{Kind: podstate.PullImage, Container: "app", Image: "img"}
		delete(in.Done, key)
		in.Failures[key] = podstate.Failure{Count: 1, At: now, RetryAt: now.Add(8 * time.Second)}
	}
	for _, tc := range []struct {
		name  string
		edits []edit
		want  string
	}{
		{"nothing happens before admission", []edit{fresh, noSandbox, func(in *Input) { in.Admitted = false }}, ""},
		{"independent actions run side by side", []edit{fresh, noSandbox}, "MountVolumes, PrepareResources, PullImage app"},
		{"the sandbox follows the volumes", []edit{noSandbox}, "RunSandbox"},
		{"no sandbox without a network", []edit{noSandbox, func(in *Input) { in.Node.NetworkError = "no CNI" }}, ""},
		{"the host's network needs no CNI", []edit{noSandbox, func(in *Input) { in.Node.NetworkError, in.Pod.Spec.HostNetwork = "no CNI", true }}, "RunSandbox"},
		{"a healthy adopted pod needs nothing, and no timer", []edit{fresh, running("app")}, ""},
		{"app containers start in turn", []edit{two}, "StartContainer app"},
		{"a postStart hook holds back the next", []edit{two, running("app"), inFlight(podstate.StartContainer, "app")}, "StartContainer app"},
		{"a bad image holds back no sibling", []edit{two, pullFailed}, "StartContainer two, wake 8s"},
		{"a restart waits for no sibling", []edit{two, running("app"), inFlight(podstate.StartContainer, "app"), exited("two", 1)},
			"StartContainer app, StartContainer two#1"},
		{"a created container is started, not replaced", []edit{instance("app", podstate.Created)}, "StartContainer app0"},
		{"even if its start was cut off", []edit{instance("app", podstate.Created, func(r *podstate.Instance) { r.StartInterrupted = true })}, "StartContainer app0"},
		{"unless it must not run twice", []edit{never, instance("app", podstate.Created, func(r *podstate.Instance) { r.StartInterrupted = true })}, "RemoveContainer app0"},
		{"unknown is stopped first", []edit{instance("app", podstate.Unknown)}, "kill app0 restart=true, StopContainer app0 by 30s"},

		{"the first restart is immediate", []edit{exited("app", 1)}, "StartContainer app#1"},
		{"unless it may have died with its shim", []edit{exited("app", 137)}, "wake 1s"},
		{"the third waits 20 s", []edit{exited("app", 1, attempt(2))}, "wake 20s"},
		{"the back-off has a cap", []edit{exited("app", 1, attempt(500))}, "wake 5m0s"},
		{"a long run resets it", []edit{exited("app", 1, attempt(9), func(r *podstate.Instance) { r.CreatedAt = now.Add(-time.Hour) })}, "StartContainer app#10"},
		{"a reboot is no crash", []edit{exited("app", 255, attempt(9), func(r *podstate.Instance) { r.Reason = "Unknown" })}, "StartContainer app#10"},
		{"a clock set back does not lengthen it", []edit{exited("app", 1, attempt(2), func(r *podstate.Instance) { r.FinishedAt = now.Add(time.Hour) })}, "StartContainer app#3"},
		{"only one dead instance is kept", []edit{exited("app", 1), exited("app", 1, attempt(1))}, "RemoveContainer app0, wake 10s"},
		{"success is final under OnFailure", []edit{onFailure, exited("app", 0)}, "terminate finished, StopSandbox box"},
		{"a removed Never container does not run again", []edit{never, exited("app", 137, func(r *podstate.Instance) { r.Gone = true })}, "terminate finished, StopSandbox box"},
		{"a rule restarts a Never container", []edit{never, rule(v1.ContainerRestartRuleActionRestart), exited("app", 42)}, "StartContainer app#1"},
		{"another code falls to its policy", []edit{rule(v1.ContainerRestartRuleActionRestart), exited("app", 1)}, "terminate finished, StopSandbox box"},
		{"a rule stops all containers at once", []edit{two, rule(v1.ContainerRestartRuleActionRestartAllContainers), exited("app", 42), running("two")},
			"kill two0 restart=true, StopContainer two0 by 0s"},
		{"and then reruns the init containers", []edit{never, withInit, rule(v1.ContainerRestartRuleActionRestartAllContainers), exited("init", 0), exited("app", 42)},
			"StartContainer init#1"},

		{"init containers come first", []edit{withInit}, "StartContainer init"},
		{"a failed one ends a Never pod", []edit{never, withInit, exited("init", 1)}, "terminate finished, StopSandbox box"},
		{"while a sidecar restarts too", []edit{never, withSidecar, withInit, inFlight(podstate.StartContainer, "side"), exited("init", 1)}, "terminate finished"},
		{"a removed one is not run again", []edit{withInit, running("app")}, ""},
		{"a sidecar's startup probe gates the next", []edit{withSidecar, running("side")}, ""},
		{"until it passes", []edit{withSidecar, running("side"), probed("side0", podstate.ProbeResult{Started: true})}, "StartContainer app"},
		{"a sidecar is restarted under Never", []edit{never, withSidecar, exited("side", 0), running("app")}, "StartContainer side#1"},
		{"and stopped when the work is done", []edit{never, withSidecar, running("side"), exited("app", 0)}, "terminate finished, StopContainer side0 by 30s"},

		{"a failed probe has its own grace", []edit{running("app"), probed("app0", podstate.ProbeResult{Failed: "liveness"}),
			app(func(c *v1.Container) { c.LivenessProbe = &v1.Probe{TerminationGracePeriodSeconds: new(int64(3))} })},
			"kill app0 restart=true, StopContainer app0 by 3s"},
		{"a clean exit on request is no success", []edit{onFailure, exited("app", 0), func(in *Input) { in.Checkpoint.Kills["app0"] = podstate.Kill{Restart: true} }},
			"StartContainer app#1"},
		{"a new image restarts its container alone", []edit{two, running("app"), running("two"), app(func(c *v1.Container) { c.Image = "new" })},
			"kill app0 restart=true, StopContainer app0 by 30s"},
		{"a container with no hash is left alone", []edit{instance("app", podstate.Running, func(r *podstate.Instance) { r.Hash = "" })}, ""},
		{"so is one that the spec does not show yet", []edit{running("app"), running("debugger")}, ""},

		{"a dead sandbox stops its containers", []edit{deadSandbox, running("app")}, "kill app0 restart=true, StopContainer app0 by 30s"},
		{"and gives back its address", []edit{deadSandbox, exited("app", 137)}, "StopSandbox box"},
		{"before the next is made", []edit{deadSandbox, exited("app", 137), done(podstate.StopSandbox, "", "box")}, "RunSandbox #1"},
		{"one that keeps dying is backed off", []edit{deadSandbox, done(podstate.StopSandbox, "", "box"),
			func(in *Input) { in.Observed.Sandboxes[0].Attempt, in.Observed.Sandboxes[0].CreatedAt = 3, now }}, "wake 3s"},
		{"a Never pod fails instead", []edit{never, withInit, deadSandbox, exited("init", 0)}, "terminate finished, StopSandbox box"},
		{"unless nothing has run", []edit{never, deadSandbox, done(podstate.StopSandbox, "", "box")}, "RunSandbox #1"},

		{"the active deadline sets a timer", []edit{running("app"), func(in *Input) { in.Pod.Spec.ActiveDeadlineSeconds = new(int64(3605)) }}, "wake 5s"},
		{"and then ends the pod", []edit{running("app"), func(in *Input) { in.Pod.Spec.ActiveDeadlineSeconds = new(int64(3600)) }},
			"terminate expired, StopContainer app0 by 30s"},
		{"preStop runs until the deadline", []edit{preStop, running("app"), terminating(podstate.Deleted, 7*time.Second)}, "RunPreStop app0, wake 7s"},
		{"and is then cut off", []edit{preStop, running("app"), terminating(podstate.Deleted, 0)}, "StopContainer app0 by 0s"},
		{"sidecars stop last", []edit{withSidecar, running("side"), running("app"), terminating(podstate.Deleted, time.Minute)}, "StopContainer app0 by 1m0s, wake 1m0s"},
		{"a deletion waits for a sandbox in the making", []edit{noSandbox, inFlight(podstate.RunSandbox, ""), terminating(podstate.Deleted, 0)}, ""},
		{"volumes stay until the sandbox has stopped", []edit{exited("app", 0), terminating(podstate.Deleted, 0)}, "StopSandbox box"},
		{"the phase waits for resources, not for volumes", []edit{exited("app", 0), terminating(podstate.Finished, 0), stoppedAndReleased}, "UnmountVolumes, Stopped"},
		{"a finished pod keeps its logs", []edit{exited("app", 0), terminating(podstate.Finished, 0), stoppedAndReleased, done(podstate.UnmountVolumes, "", "")},
			"RemoveCgroup, Stopped"},
		{"a deleted one loses its sandbox, and then its files", []edit{deleted, noSandbox, terminating(podstate.Deleted, 0),
			done(podstate.ReleaseResources, "", ""), done(podstate.UnmountVolumes, "", "")}, "RemoveCgroup, RemoveFiles, Stopped"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			if got := describe(input(tc.edits...)); got != tc.want {
				t.Errorf("\n got %s\nwant %s", got, tc.want)
			}
		})
	}
}

func summary(status v1.PodStatus) string {
	words := []string{string(status.Phase)}
	for _, c := range slices.Concat(status.InitContainerStatuses, status.ContainerStatuses) {
		word := c.Name + " running"
		if c.State.Waiting != nil {
			word = c.Name + " " + c.State.Waiting.Reason
		} else if c.State.Terminated != nil {
			word = fmt.Sprint(c.Name, " exit ", c.State.Terminated.ExitCode)
		}
		if last := c.LastTerminationState.Terminated; last != nil {
			word += " after " + bare(last.ContainerID)
		}
		words = append(words, word)
	}
	if ready := podstate.Condition(&status, v1.PodReady); ready != nil {
		words = append(words, strings.TrimSpace("Ready="+string(ready.Status)+" "+ready.Reason))
	}
	return strings.Join(words, ", ")
}

func bare(id string) string { return strings.TrimPrefix(id, "containerd://") }

func TestStatus(t *testing.T) {
	never := policy(v1.RestartPolicyNever)
	finished := terminating(podstate.Finished, 0)
	for _, tc := range []struct {
		name  string
		edits []edit
		want  string
	}{
		{"new", []edit{noSandbox}, "Pending, app ContainerCreating, Ready=False ContainersNotReady"},
		{"initializing", []edit{withInit, running("init")}, "Pending, init running, app PodInitializing, Ready=False ContainersNotReady"},
		{"ready", []edit{running("app")}, "Running, app running, Ready=True"},
		{"a probe has yet to pass", []edit{running("app"), app(func(c *v1.Container) { c.ReadinessProbe = &v1.Probe{} })},
			"Running, app running, Ready=False ContainersNotReady"},
		{"a failed postStart hook is never ready", []edit{running("app"), func(in *Input) { in.Checkpoint.Kills["app0"] = podstate.Kill{PostStartFailed: true} }},
			"Running, app PostStartHookError, Ready=False ContainersNotReady"},
		{"a gate is closed", []edit{running("app"), func(in *Input) { in.Pod.Spec.ReadinessGates = []v1.PodReadinessGate{{ConditionType: "lb"}} }},
			"Running, app running, Ready=False ReadinessGatesNotReady"},
		{"backing off", []edit{exited("app", 1, attempt(1))}, "Running, app CrashLoopBackOff after app1, Ready=False ContainersNotReady"},
		{"not terminal while it holds resources", []edit{never, exited("app", 0), finished}, "Running, app exit 0, Ready=False ContainersNotReady"},
		{"succeeded", []edit{never, exited("app", 0), finished, stoppedAndReleased}, "Succeeded, app exit 0, Ready=False PodCompleted"},
		{"a sidecar's code does not count", []edit{never, withSidecar, exited("side", 137), exited("app", 0), finished, stoppedAndReleased},
			"Succeeded, side exit 137, app exit 0, Ready=False PodCompleted"},
		{"an eviction fails it whatever the code", []edit{exited("app", 0), terminating(podstate.Disrupted, 0), stoppedAndReleased},
			"Failed, app exit 0, Ready=False PodFailed"},
		{"deleted before it ran", []edit{terminating(podstate.Deleted, 0), stoppedAndReleased}, "Failed, app exit 137, Ready=False PodFailed"},
		{"an init container failed", []edit{never, withInit, exited("init", 7), finished, stoppedAndReleased},
			"Failed, init exit 7, app PodInitializing, Ready=False PodFailed"},
		{"rejected", []edit{noSandbox, terminating(podstate.Rejected, 0), done(podstate.ReleaseResources, "", "")}, "Failed"},
		{"rejected after it has waited", []edit{noSandbox, terminating(podstate.Rejected, 0), done(podstate.ReleaseResources, "", ""),
			func(in *Input) { in.Previous.ContainerStatuses = []v1.ContainerStatus{{Name: "app"}} }}, "Failed"},
		{"rejected after it has run", []edit{exited("app", 255), terminating(podstate.Rejected, 0), stoppedAndReleased}, "Failed, app exit 255, Ready=False PodFailed"},
		{"an init container that was removed had succeeded, if the app runs", []edit{withInit, running("app")}, "Running, init exit 0, app running, Ready=True"},
		{"also if only its log tells of it", []edit{withInit, exited("init", 137, func(i *podstate.Instance) { i.Gone = true }), running("app")},
			"Running, init exit 0, app running, Ready=True"},
		{"also once the pod has ended", []edit{never, withInit, exited("init", 137, func(i *podstate.Instance) { i.Gone = true }), exited("app", 0), finished,
			stoppedAndReleased, func(in *Input) {
				in.Previous.InitContainerStatuses = []v1.ContainerStatus{{Name: "init", State: v1.ContainerState{Terminated: &v1.ContainerStateTerminated{}}}}
			}}, "Succeeded, init exit 0, app exit 0, Ready=False PodCompleted"},
		{"a terminal phase never goes back", []edit{running("app"), finished, func(in *Input) { in.Previous.Phase = v1.PodFailed }},
			"Failed, app running, Ready=False PodFailed"},
		{"what the API server would refuse is held back", []edit{policy(v1.RestartPolicyOnFailure), withInit, instance("init", podstate.Running, attempt(1)),
			func(in *Input) {
				in.Previous.InitContainerStatuses = []v1.ContainerStatus{{Name: "init", State: v1.ContainerState{Terminated: &v1.ContainerStateTerminated{}}}}
			}}, "Pending, init exit 0, app PodInitializing, Ready=False ContainersNotReady"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			in := input(tc.edits...)
			if got := summary(Status(in, Next(in))); got != tc.want {
				t.Errorf("\n got %s\nwant %s", got, tc.want)
			}
		})
	}
}

func TestAPodIsPendingAgainWhileItsInitContainersRunAnew(t *testing.T) {
	inOldSandbox := func(i *podstate.Instance) { i.SandboxID = "old" }
	rerunning := instance("init", podstate.Running, attempt(1))
	for _, tc := range []struct {
		name         string
		edits        []edit
		before, want v1.PodPhase
	}{
		{"no sandbox yet", []edit{noSandbox}, v1.PodRunning, v1.PodRunning},
		{"in a new sandbox", []edit{rerunning}, v1.PodRunning, v1.PodPending},
		{"deleted meanwhile", []edit{rerunning, terminating(podstate.Deleted, time.Minute)}, v1.PodPending, v1.PodPending},
		{"once they are done", []edit{exited("init", 0, attempt(1))}, v1.PodPending, v1.PodRunning},
		{"not for one that was only removed", []edit{exited("app", 1, attempt(1))}, v1.PodRunning, v1.PodRunning},
	} {
		in := input(append([]edit{withInit, exited("init", 0, inOldSandbox), exited("app", 137, inOldSandbox)}, tc.edits...)...)
		in.Previous.Phase = tc.before
		if got := Status(in, Next(in)).Phase; got != tc.want {
			t.Errorf("%s: it is %s, want %s", tc.name, got, tc.want)
		}
	}
}

func TestWaitingMessageHoldsTheCause(t *testing.T) {
	in := input(fresh, noSandbox)
	in.Progress[podstate.ActionKey{Kind: podstate.MountVolumes}] = `secret "db" not found`
	if got := Status(in, Next(in)).ContainerStatuses[0].State.Waiting.Message; got != `secret "db" not found` {
		t.Errorf("message = %q", got)
	}
}

func TestTransitionTimeMovesOnlyWithItsCondition(t *testing.T) {
	in := input()
	first := Status(in, Next(in))
	in = input(running("app"))
	in.Previous, in.Now = &first, now.Add(time.Minute)
	second := Status(in, Next(in))
	for kind, want := range map[v1.PodConditionType]time.Time{v1.PodInitialized: now, v1.PodReady: in.Now} {
		if got := podstate.Condition(&second, kind).LastTransitionTime.Time; !got.Equal(want) {
			t.Errorf("%s moved at %s, want %s", kind, got, want)
		}
	}
}

func TestPodIPsBeginWithTheNodesFamily(t *testing.T) {
	sandbox := &podstate.Sandbox{IPs: []string{"fd00::2", "10.0.0.2", "10.0.0.3"}}
	for node, want := range map[string]string{"192.0.2.1": "10.0.0.2 fd00::2", "2001:db8::1": "fd00::2 10.0.0.2"} {
		if got := strings.Join(PodIPs(&v1.Pod{}, sandbox, []string{node}), " "); got != want {
			t.Errorf("on node %s: %s, want %s", node, got, want)
		}
	}
}
