package podstate

import (
	"maps"
	"time"

	v1 "k8s.io/api/core/v1"
)

// A Checkpoint is what must survive a restart of the agent, and cannot be read
// back from the runtime. The JSON names are the stored format.
//
// Snapshots share its maps and pointers, so the worker replaces them and never
// changes them in place.
type Checkpoint struct {
	Origin       Origin                 `json:"origin"`
	StartTime    time.Time              `json:"startTime,omitzero"` // when the pod was admitted
	ProbeResults map[string]ProbeResult `json:"verdicts,omitempty"` // by container id
	Kills        map[string]Kill        `json:"stops,omitempty"`    // by container id
	Termination  *Termination           `json:"ending,omitempty"`
	// PostStartPending has the ids of the containers whose start has begun, and
	// whose postStart hook has not succeeded yet.
	PostStartPending map[string]bool `json:"postStartPending,omitempty"`
	// PreStopDone has the ids of the containers whose preStop hook has run to its end.
	PreStopDone map[string]bool `json:"preStopDone,omitempty"`
	// RuntimeHandler is the handler of the pod's RuntimeClass. CRI-O does not report it.
	RuntimeHandler string `json:"runtimeHandler,omitempty"`
	// InterruptedStarts has, by container name, the attempt of an instance that
	// was removed with [Instance.StartInterrupted] set. It counts as having run.
	InterruptedStarts map[string]int32 `json:"cutOff,omitempty"`
	// FinalStatus is the status of a finished static pod, which no API server keeps.
	FinalStatus *v1.PodStatus `json:"final,omitempty"`
}

// AwaitsPostStart reports whether a container's postStart hook has yet to
// succeed. A container that is to be stopped needs its hook no more.
func (c Checkpoint) AwaitsPostStart(id string) bool {
	_, killed := c.Kills[id]
	return c.PostStartPending[id] && !killed && c.Termination == nil
}

// A ProbeResult is what the probes of one container instance have concluded.
type ProbeResult struct {
	Started bool `json:"started"`
	Ready   bool `json:"ready"`
	// Failed names the probe that has reached its failureThreshold, so that the
	// container must be killed. It is empty if none has.
	Failed FailedProbe `json:"failed,omitempty"`
	// Output is the output of the latest probe that changed the result.
	Output string `json:"evidence,omitempty"`
	// Undetermined marks an adopted container that has not been probed yet, and
	// of which neither a checkpoint nor a status tells.
	Undetermined bool `json:"-"`
}

// A FailedProbe is a kind of probe whose failure kills its container.
type FailedProbe string

// The probes that can kill a container.
const (
	LivenessFailed FailedProbe = "liveness"
	StartupFailed  FailedProbe = "startup"
)

// A Kill is the decision to stop one container instance while its pod goes on.
// It is checkpointed before the stop begins, so that a restarted agent keeps
// the deadline and knows what the container's exit means.
type Kill struct {
	// Reason completes the sentence "Container NAME ...", as in "failed liveness probe".
	Reason   string    `json:"why"`
	Deadline time.Time `json:"deadline"` // when SIGKILL is due
	// Restart means that the container is restarted whatever its exit code. A
	// program that exits 0 because it was told to stop has not completed.
	Restart bool `json:"restart,omitempty"`
	// PostStartFailed means that its postStart hook failed, so that it never
	// counts as started or ready.
	PostStartFailed bool `json:"unstarted,omitempty"`
	// NoBackOff means that the container is not at fault, as when its image was
	// changed, so that it restarts at once.
	NoBackOff bool `json:"planned,omitempty"`
}

// A TerminationCause is why a pod is terminated.
type TerminationCause string

// The causes of a [Termination].
const (
	Finished  TerminationCause = "finished"  // its containers have nothing more to do
	Deleted   TerminationCause = "deleted"   // its source no longer wants it
	Rejected  TerminationCause = "rejected"  // it was not admitted
	Expired   TerminationCause = "expired"   // activeDeadlineSeconds has passed
	Disrupted TerminationCause = "disrupted" // eviction, preemption or the node's shutdown
)

// A Termination is the decision to stop a whole pod for good. A running agent
// never takes it back; only a later start can, with [Checkpoint.Revived].
type Termination struct {
	Cause    TerminationCause `json:"cause"`
	Reason   string           `json:"reason,omitempty"` // for the pod's status
	Message  string           `json:"message,omitempty"`
	Deadline time.Time        `json:"deadline"` // when SIGKILL is due
	// Disruption, if set, is the reason of the DisruptionTarget condition.
	Disruption string `json:"disruption,omitempty"`
	// Interrupted has the ids of the containers that a disruption has stopped,
	// and that may run again if the pod is revived.
	Interrupted []string `json:"interrupted,omitempty"`
}

// Fails reports whether the pod's phase is Failed whatever its exit codes.
func (t *Termination) Fails() bool { return t.Cause != Finished && t.Cause != Deleted }

// The reasons of a [Termination] that other packages look for.
const (
	Evicted  = "Evicted"    // the pod was evicted, or refused under node pressure
	ShutDown = "Terminated" // the pod was stopped for the node's shutdown
)

// Revived returns the checkpoint without its termination. It serves a disrupted
// pod that no controller would replace, such as a static pod after a reboot.
// The containers that the disruption stopped restart at once.
func (c Checkpoint) Revived() Checkpoint {
	kills := map[string]Kill{}
	maps.Copy(kills, c.Kills)
	for _, id := range c.Termination.Interrupted {
		kills[id] = Kill{Reason: "was stopped with its pod", Deadline: c.Termination.Deadline, Restart: true, NoBackOff: true}
	}
	c.Kills = kills
	c.Termination = nil
	c.FinalStatus = nil
	return c
}
