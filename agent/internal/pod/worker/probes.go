package worker

import (
	"context"
	"fmt"
	"strings"

	v1 "k8s.io/api/core/v1"

	"deckhand/agent/internal/pod/plan"
	"deckhand/agent/internal/podstate"
	"deckhand/prober"
)

// A liveContainer is what the worker keeps about a container instance until it
// exits: how to stop its probes, and how far its own stop has come.
type liveContainer struct {
	stopProbes context.CancelFunc // nil until its probes have started
	probedIP   string             // the pod's address when they started
	// stopping is closed when its stop begins, after which no probe may kill it.
	stopping chan struct{}
	// stopAnnounced means that its Killing event has been sent.
	stopAnnounced bool
}

// ensureLive returns the entry for an instance, and adds one if there is none.
func (s *state) ensureLive(id string) *liveContainer {
	if s.live[id] == nil {
		s.live[id] = &liveContainer{stopping: make(chan struct{})}
	}
	return s.live[id]
}

func (c *liveContainer) markStopping() {
	select {
	case <-c.stopping:
	default:
		close(c.stopping)
	}
}

// syncProbesAndLogs starts probes and log rotation for each running container,
// and stops them for each that is no longer alive.
func (s *state) syncProbesAndLogs() {
	for id, live := range s.live {
		if instance := s.Observed.ByID(id); instance == nil || !instance.Alive() {
			if live.stopProbes != nil {
				live.stopProbes()
			}
			s.deps.Logs.Forget(id)
			delete(s.live, id)
		}
	}
	for i := range s.Observed.Instances {
		instance := &s.Observed.Instances[i]
		if instance.State != podstate.Running {
			continue
		}
		live := s.ensureLive(instance.ID)
		if s.Checkpoint.Termination != nil {
			live.markStopping() // Even a sidecar whose stop comes last is not killed by a probe now.
		}
		if live.stopProbes != nil {
			// On the host's network, the pod's address can come late or change.
			if ip := s.podIP(); ip == "" || ip == live.probedIP {
				continue
			}
			live.stopProbes()
		}
		s.deps.Logs.Watch(instance.ID, instance.LogPath)
		// Probes begin only once the postStart hook has succeeded.
		if !s.isStarting(instance.Name) && !s.Checkpoint.AwaitsPostStart(instance.ID) && !s.Checkpoint.Kills[instance.ID].PostStartFailed {
			s.startProbes(instance, live)
		}
	}
}

func (s *state) isStarting(container string) bool {
	for key := range s.running {
		if key.Kind == podstate.StartContainer && key.Container == container {
			return true
		}
	}
	return false
}

func (s *state) isStartingAny() bool {
	for key := range s.running {
		if key.Kind == podstate.StartContainer {
			return true
		}
	}
	return false
}

// announceStop tells the prober that a container is stopping, and sends its one Killing event.
func (s *state) announceStop(stop podstate.ActionKey) {
	live := s.ensureLive(stop.ID)
	live.markStopping()
	if live.stopAnnounced {
		return
	}
	live.stopAnnounced = true
	message := "Stopping container " + stop.Container
	if kill, killed := s.Checkpoint.Kills[stop.ID]; killed && s.Checkpoint.Termination == nil {
		message = fmt.Sprintf("Container %s %s", stop.Container, kill.Reason)
		if kill.Restart {
			message += ", will be restarted"
		}
	}
	s.deps.Events.Event(podstate.EventObject(s.spec, stop.Container), v1.EventTypeNormal, "Killing", message)
}

func (s *state) podIP() string {
	if ips := plan.PodIPs(s.spec, s.Observed.ReadySandbox(), s.Node.IPs); len(ips) > 0 {
		return ips[0]
	}
	return ""
}

// startProbes runs an instance's probes in a goroutine that reports to setProbeResult.
func (s *state) startProbes(instance *podstate.Instance, live *liveContainer) {
	live.probedIP = s.podIP()
	c, inSpec := podstate.ContainerNamed(s.spec, instance.Name)
	if !inSpec || c.StartupProbe == nil && c.LivenessProbe == nil && c.ReadinessProbe == nil {
		live.stopProbes = func() {} // Not nil, so that syncProbesAndLogs does not try again.
		return
	}
	id := instance.ID
	previous := s.Checkpoint.ProbeResults[id]
	target := prober.Target{
		Pod: s.spec, Container: c.Container, EventObject: podstate.EventObject(s.spec, c.Name),
		ID: id, PodIP: live.probedIP, StartedAt: instance.StartedAt, Stopping: live.stopping,
		Previous: prober.Result{Started: previous.Started, Ready: previous.Ready, Output: previous.Output, Undetermined: previous.Undetermined},
	}
	ctx, cancel := context.WithCancel(s.ctx)
	live.stopProbes = cancel
	s.children.Go(func() {
		s.deps.Prober.Run(ctx, target, func(result prober.Result) {
			s.inbox.Send(func(s *state) { s.setProbeResult(c.Name, id, result) })
		})
	})
}

// setProbeResult puts the prober's result in the checkpoint. If it is a failed
// liveness or startup probe, the next plan kills the container, and restarts it
// unless its restart policy is Never: see shouldKill in package plan.
func (s *state) setProbeResult(container, id string, result prober.Result) {
	before := s.Checkpoint.ProbeResults[id]
	after := podstate.ProbeResult{
		Started: result.Started, Ready: result.Ready, Failed: podstate.FailedProbe(strings.ToLower(string(result.Failed))),
		Output: result.Output, Undetermined: result.Undetermined,
	}
	s.Checkpoint.ProbeResults = withEntry(s.Checkpoint.ProbeResults, id, after)
	var event podstate.TimelineEvent
	switch {
	case after.Failed != before.Failed:
		event = podstate.TimelineEvent{What: podstate.TimelineProbeFailed, Why: string(after.Failed), Error: after.Output}
	case after.Ready && !before.Ready:
		event = podstate.TimelineEvent{What: "Ready"}
	case before.Ready && !after.Ready:
		event = podstate.TimelineEvent{What: podstate.TimelineUnready, Error: after.Output}
	case after.Started != before.Started:
		event = podstate.TimelineEvent{What: "StartedUp"}
	default:
		return
	}
	event.Container = container
	s.addToTimeline(event)
	s.checkpointNow()
}
