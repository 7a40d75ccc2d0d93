package worker

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"deckhand/agent/internal/podstate"
	"deckhand/agent/internal/runtime/cri"
	"deckhand/internal/backoff"
)

// An observer schedules the reading of the pod's state from the runtime. One
// observation runs at a time.
type observer struct {
	wanted  bool // another observation must begin
	running bool
	relist  bool // the next observation must list the pod's ids first
	// stale means that an action may have changed the runtime since Input.Observed
	// was read, or that it has never been read.
	stale       bool
	hasObserved bool
	// generation counts the calls of invalidate. An observation that began in an
	// earlier generation is thrown away.
	generation int

	err     error // of the latest observation
	backOff backoff.Exponential
	retryAt time.Time
}

func newObserver() observer {
	return observer{wanted: true, stale: true, backOff: backoff.Exponential{Initial: 200 * time.Millisecond, Max: 2 * time.Second}}
}

// invalidate is called after an action that may have changed the runtime.
func (o *observer) invalidate(relist bool) {
	o.generation++
	o.wanted = true
	o.stale = true
	o.relist = o.relist || relist
}

// observeIfWanted begins an observation, in a goroutine that reports back to observationEnded.
func (s *state) observeIfWanted() {
	o := &s.observer
	if !o.wanted || o.running {
		return
	}
	if time.Now().Before(o.retryAt) {
		s.wakeBy(o.retryAt)
		return
	}
	o.wanted = false
	o.running = true
	uid, relist, generation, previous := s.spec.UID, o.relist, o.generation, s.Observed // The goroutine must not read s.
	s.children.Go(func() {
		observed, err := s.deps.Observer.Observe(s.ctx, uid, relist)
		for i := range observed.Instances {
			instance := &observed.Instances[i]
			addTerminationMessage(instance, previous.ByID(instance.ID))
			instance.StartInterrupted = s.deps.startWasInterrupted(instance)
		}
		s.inbox.Send(func(s *state) { s.observationEnded(observed, generation, err) })
	})
}

// startWasInterrupted reports whether a created instance has a log file.
// containerd opens that only as it starts the container, so a start had begun.
// Other runtimes open it earlier, and it tells nothing there.
func (d *Dependencies) startWasInterrupted(instance *podstate.Instance) bool {
	if instance.State != podstate.Created || d.Node.Facts("").Runtime != cri.Containerd {
		return false
	}
	_, err := os.Lstat(instance.LogPath)
	return err == nil
}

func (s *state) observationEnded(observed podstate.Observation, generation int, err error) {
	o := &s.observer
	if err != nil && o.err == nil {
		klog.FromContext(s.ctx).Error(err, "Cannot read the pod's state from the runtime; trying again")
	}
	o.running = false
	o.err = err
	if err != nil {
		o.wanted = true
		o.retryAt = time.Now().Add(o.backOff.Next())
		return
	}
	o.backOff.Reset()
	if generation != o.generation {
		return // It began before an action ended. That action has asked for another.
	}
	first := !o.hasObserved
	previous := s.Observed
	if first && s.initial.Arrival != Fresh {
		previous.Instances = s.instancesBeforeAdoption(observed)
	}
	s.Observed = keepGoneInstances(observed, previous)
	if first {
		s.adopt()
	}
	s.reportStateChanges(previous, first)
	o.hasObserved = true
	o.stale = false
	o.relist = false
	s.forgetRemovedIDs()
}

// reportStateChanges tells the container manager, the timeline and the event
// recorder of containers that have started or exited. After the first
// observation, every container counts as changed.
func (s *state) reportStateChanges(previous podstate.Observation, first bool) {
	for i := range s.Observed.Instances {
		instance := &s.Observed.Instances[i]
		was := previous.ByID(instance.ID)
		changed := first || was == nil || was.State != instance.State
		switch {
		case instance.State == podstate.Exited && (changed || was.Reason != instance.Reason):
			s.deps.Resources.ContainerEnded(s.spec.UID, instance.Name, instance.ID)
			rebooted := first && s.endedByReboot(instance)
			s.addExitToTimeline(instance, rebooted, first)
			if changed && !first && s.deps.OnExit != nil {
				s.deps.OnExit(s.spec, instance)
			}
			// An earlier agent is taken to have reported an exit of which this one has no earlier state.
			alreadyReported := was == nil && first || was != nil && was.Reason == instance.Reason
			if !alreadyReported && !rebooted {
				s.logExit(instance)
			}
			if instance.Reason == "OOMKilled" && !alreadyReported {
				s.deps.Events.Event(podstate.EventObject(s.spec, instance.Name), v1.EventTypeWarning, instance.Reason,
					fmt.Sprintf("Container %s was killed because it, its pod or the node ran out of memory", instance.Name))
			}
		case instance.State == podstate.Running && changed:
			// The action has said so too, unless its call to the runtime seemed to fail.
			s.deps.Resources.ContainerStarted(s.spec.UID, instance.Name, instance.ID)
			s.warnOfIgnoredStopSignal(instance)
		}
	}
}

func (s *state) warnOfIgnoredStopSignal(instance *podstate.Instance) {
	if c, inSpec := podstate.ContainerNamed(s.spec, instance.Name); inSpec && instance.IgnoresStopSignal(c.Container) {
		s.deps.Events.Event(podstate.EventObject(s.spec, instance.Name), v1.EventTypeWarning, "StopSignalIgnored", fmt.Sprintf(
			"The container runtime does not support lifecycle.stopSignal, so container %s gets its image's signal; set STOPSIGNAL in the image", instance.Name))
	}
}

// keepGoneInstances adds to an observation the previous instances that the
// runtime no longer has, marked Gone. It keeps those among the last two of
// their container, which is as many as a status shows.
func keepGoneInstances(observed, previous podstate.Observation) podstate.Observation {
	for _, old := range previous.Instances {
		present := slices.ContainsFunc(observed.Instances, func(i podstate.Instance) bool { return i.Name == old.Name && i.Attempt == old.Attempt })
		neverRan := old.State == podstate.Created && !old.StartInterrupted
		if present || neverRan {
			continue
		}
		old.Gone = true
		if old.State == podstate.Created {
			old.State, old.ExitCode, old.FinishedAt = podstate.Exited, podstate.StartErrorCode, time.Now()
			old.Reason, old.Message = "StartError", "The runtime was interrupted while it started the container, which may have run"
		} else if old.Alive() {
			old.State, old.ExitCode, old.FinishedAt = podstate.Exited, 137, time.Now()
			old.Reason, old.Message = "ContainerStatusUnknown", "The runtime no longer has the container, which was running"
		}
		observed.Instances = append(observed.Instances, old)
	}
	observed.Sort()
	kept := observed.Instances[:0]
	startedByName := map[string]int{}
	for _, instance := range observed.Instances {
		if instance.State != podstate.Created {
			startedByName[instance.Name]++
		}
		if !instance.Gone || startedByName[instance.Name] <= 2 {
			kept = append(kept, instance)
		}
	}
	observed.Instances = kept
	return observed
}

// forgetRemovedIDs drops what is known of ids that the observation no longer
// has, so that a pod which restarts for years does not grow.
func (s *state) forgetRemovedIDs() {
	removed := func(id string) bool {
		return id != "" && s.Observed.ByID(id) == nil &&
			!slices.ContainsFunc(s.Observed.Sandboxes, func(sandbox podstate.Sandbox) bool { return sandbox.ID == id })
	}
	maps.DeleteFunc(s.Done, func(key podstate.ActionKey, _ bool) bool { return removed(key.ID) })
	maps.DeleteFunc(s.Failures, func(key podstate.ActionKey, _ podstate.Failure) bool { return removed(key.ID) })
	// Snapshots share the checkpoint's maps.
	s.Checkpoint.Kills = maps.Clone(s.Checkpoint.Kills)
	s.Checkpoint.ProbeResults = maps.Clone(s.Checkpoint.ProbeResults)
	s.Checkpoint.PostStartPending = maps.Clone(s.Checkpoint.PostStartPending)
	s.Checkpoint.PreStopDone = maps.Clone(s.Checkpoint.PreStopDone)
	// An observation that is under way may be older than the container of a start in progress.
	maps.DeleteFunc(s.Checkpoint.PostStartPending, func(id string, _ bool) bool { return removed(id) && !s.isStartingAny() })
	maps.DeleteFunc(s.Checkpoint.PreStopDone, func(id string, _ bool) bool { return removed(id) })
	maps.DeleteFunc(s.Checkpoint.Kills, func(id string, _ podstate.Kill) bool { return removed(id) })
	maps.DeleteFunc(s.Checkpoint.ProbeResults, func(id string, _ podstate.ProbeResult) bool { return removed(id) })
}
