package worker

import (
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"deckhand/agent/internal/podstate"
	"deckhand/agent/internal/runtime/crispec"
)

// adopt runs once, after the first observation. For a pod that was on the node
// before the agent started, it rebuilds what the checkpoint does not hold.
func (s *state) adopt() {
	if s.isOrphan() {
		s.adoptOrphan()
		return
	}
	s.arrivedFinished = podstate.Terminal(s.Previous.Phase) && !s.Observed.AnyAlive() && !s.statusShowsRunning()
	if s.initial.Arrival == Fresh {
		return
	}
	s.dropDoubtfulPostStarts()
	// A static pod with no checkpoint has no status either: a kubelet started it.
	hasCheckpoint := !s.Checkpoint.StartTime.IsZero()
	unknownStaticPod := !hasCheckpoint && s.Checkpoint.Origin.Static()
	if !hasCheckpoint {
		s.Checkpoint.StartTime = s.estimateStartTime()
	}
	for _, instance := range s.Observed.Instances {
		c, inSpec := podstate.ContainerNamed(s.spec, instance.Name)
		if _, known := s.Checkpoint.ProbeResults[instance.ID]; known || !inSpec || instance.State != podstate.Running {
			continue
		}
		if status := podstate.ContainerStatus(s.Previous, c.Name); status != nil && bareID(status.ContainerID) == instance.ID {
			reported := podstate.ProbeResult{Started: status.Started != nil && *status.Started, Ready: status.Ready}
			s.Checkpoint.ProbeResults = withEntry(s.Checkpoint.ProbeResults, instance.ID, reported)
		} else if unknownStaticPod {
			s.Checkpoint.ProbeResults = withEntry(s.Checkpoint.ProbeResults, instance.ID, presumedProbeResult(c, instance))
		}
	}
	if unknownStaticPod {
		s.checkpointNow()
	}
	s.registerWithManagers()
}

// adoptOrphan recovers the grace period, preStop hooks and ports from the
// containers' annotations, and then removes the pod.
func (s *state) adoptOrphan() {
	s.spec = s.spec.DeepCopy()
	crispec.Recover(s.spec, &s.Observed)
	if s.Checkpoint.Origin.Source == podstate.FromAPI {
		// Only a forced deletion removes an API object before its pod has stopped.
		s.spec.Spec.TerminationGracePeriodSeconds = new(int64(0))
	}
	s.remove()
}

func (s *state) statusShowsRunning() bool {
	for c := range podstate.Containers(s.spec) {
		if status := podstate.ContainerStatus(s.Previous, c.Name); status != nil && status.State.Running != nil {
			return true
		}
	}
	return false
}

func (s *state) estimateStartTime() time.Time {
	if s.Previous.StartTime != nil {
		return s.Previous.StartTime.Time
	}
	if all := s.Observed.Sandboxes; len(all) > 0 {
		return all[len(all)-1].CreatedAt
	}
	return time.Now()
}

// presumedProbeResult is for a running container of which neither a checkpoint
// nor a status tells. It counts as started if it has run for longer than its
// startup probe would have allowed.
func presumedProbeResult(c podstate.Container, instance podstate.Instance) podstate.ProbeResult {
	started := true
	if probe := c.StartupProbe; probe != nil {
		allowed := podstate.Seconds(int64(probe.InitialDelaySeconds) + int64(probe.FailureThreshold+1)*int64(probe.PeriodSeconds))
		started = time.Since(instance.StartedAt) > allowed
	}
	return podstate.ProbeResult{Started: started, Undetermined: !started || c.ReadinessProbe != nil}
}

// instancesBeforeAdoption returns the instances that an adopted pod is known to
// have had, from its last status, its checkpoint or its log files. The runtime
// may have lost them since, and a container that has run must not seem new.
func (s *state) instancesBeforeAdoption(observed podstate.Observation) (instances []podstate.Instance) {
	for c := range podstate.Containers(s.spec) {
		lastReported := int32(-1)
		if status := podstate.ContainerStatus(s.Previous, c.Name); status != nil && status.ContainerID != "" {
			reported := instancesFromStatus(status, observed)
			instances = append(instances, reported...)
			lastReported = reported[0].Attempt
		}
		interrupted, wasInterrupted := s.Checkpoint.InterruptedStarts[c.Name]
		if wasInterrupted && interrupted > lastReported {
			instances = append(instances, podstate.Instance{Name: c.Name, Attempt: interrupted, State: podstate.Created, StartInterrupted: true})
		}
		if lastReported >= 0 {
			continue
		}
		if attempt, ran := s.deps.LastLoggedAttempt(s.spec, c.Name); ran && (!wasInterrupted || int32(attempt) > interrupted) {
			instances = append(instances, podstate.Instance{Name: c.Name, Attempt: int32(attempt), State: podstate.Running})
		}
	}
	return instances
}

// instancesFromStatus returns the one or two instances that a status tells of, newest first.
func instancesFromStatus(status *v1.ContainerStatus, observed podstate.Observation) []podstate.Instance {
	latest := podstate.Instance{
		ID: bareID(status.ContainerID), Name: status.Name, Attempt: status.RestartCount, State: podstate.Running,
		Image: status.Image, ImageRef: status.ImageID, User: status.User,
	}
	// A kubelet may report more restarts than the runtime has counted.
	for _, actual := range observed.Instances {
		if actual.Name == latest.Name && (actual.ID == latest.ID || actual.Alive() && actual.Attempt < latest.Attempt) {
			latest.Attempt = actual.Attempt
		}
	}
	exit, earlierExit := status.State.Terminated, status.LastTerminationState.Terminated
	if exit == nil && earlierExit != nil && earlierExit.ContainerID == status.ContainerID {
		exit, earlierExit = earlierExit, nil // It is waiting to be restarted.
	}
	if running := status.State.Running; running != nil {
		latest.StartedAt = running.StartedAt.Time
	}
	latest = withExit(latest, exit)
	// A status names no sandbox, and its times are whole seconds.
	if sandbox := observed.ReadySandbox(); sandbox != nil && !latest.StartedAt.Before(sandbox.CreatedAt.Truncate(time.Second)) {
		latest.SandboxID = sandbox.ID
	}
	if earlierExit == nil || latest.Attempt < 1 {
		return []podstate.Instance{latest}
	}
	earlier := latest
	earlier.ID = bareID(earlierExit.ContainerID)
	earlier.Attempt--
	return []podstate.Instance{latest, withExit(earlier, earlierExit)}
}

// bareID drops the scheme from a status's container id, such as containerd://ID.
func bareID(containerID string) string {
	_, id, _ := strings.Cut(containerID, "://")
	return id
}

func withExit(instance podstate.Instance, exit *v1.ContainerStateTerminated) podstate.Instance {
	if exit != nil {
		instance.State = podstate.Exited
		instance.ExitCode, instance.Reason, instance.Message = exit.ExitCode, exit.Reason, exit.Message
		instance.CreatedAt, instance.StartedAt, instance.FinishedAt = exit.StartedAt.Time, exit.StartedAt.Time, exit.FinishedAt.Time
	}
	return instance
}
