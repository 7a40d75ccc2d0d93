package podstate

import (
	"fmt"
	"time"
)

// An ActionKind is a kind of work that is done for a pod.
type ActionKind string

// The kinds of action, roughly in the order of a pod's life.
const (
	MountVolumes     ActionKind = "MountVolumes"
	PrepareResources ActionKind = "PrepareResources"
	RunSandbox       ActionKind = "RunSandbox"
	PullImage        ActionKind = "PullImage"
	StartContainer   ActionKind = "StartContainer" // create it if need be, start it, run its postStart hook
	ApplyResize      ActionKind = "ApplyResize"
	RunPreStop       ActionKind = "RunPreStop"
	StopContainer    ActionKind = "StopContainer"
	RemoveContainer  ActionKind = "RemoveContainer"
	StopSandbox      ActionKind = "StopSandbox"
	RemoveSandbox    ActionKind = "RemoveSandbox"
	ReleaseResources ActionKind = "ReleaseResources"
	UnmountVolumes   ActionKind = "UnmountVolumes"
	RemoveCgroup     ActionKind = "RemoveCgroup"
	RemoveFiles      ActionKind = "RemoveFiles"
)

// An ActionKey identifies an action. Two actions with equal keys are the same
// work, so a plan that lists a running action's key again lets it run on.
type ActionKey struct {
	Kind      ActionKind
	Container string    // the container's name, if the action is about one
	ID        string    // the container's or the sandbox's id, if it exists already
	Image     string    // the image to pull or to start
	Deadline  time.Time // for StopContainer: when SIGKILL is due
}

// Conflicts reports whether two actions must not run at the same time.
func (k ActionKey) Conflicts(other ActionKey) bool {
	if k.Kind == RunPreStop && other.Kind == StopContainer || k.Kind == StopContainer && other.Kind == RunPreStop {
		return false // A hook that overruns the grace period goes on while its container is stopped.
	}
	if k.ID != "" && k.ID == other.ID {
		return true
	}
	if k.Kind == RemoveContainer || other.Kind == RemoveContainer {
		return false // Removing an old instance does not hold up the next one.
	}
	if k.Container != "" {
		return k.Container == other.Container
	}
	return k == other
}

// An Action is one unit of work for a pod, with its arguments.
type Action struct {
	ActionKey
	// Reason says why the action is needed. The pod's timeline shows it.
	Reason string
	// SandboxID is the sandbox in which a container is to start.
	SandboxID string
	// PostStartOnly means that the container runs already, and that only the
	// postStart hook is left of its start.
	PostStartOnly bool
	// Attempt numbers a new sandbox or container. The runtime refuses a second
	// one with the same name and attempt, so a repeated action makes no duplicate.
	Attempt uint32
	// BackOffCount and RestartAllCount become annotations of a new container.
	// See the fields of [Instance] with the same names.
	BackOffCount, RestartAllCount int
}

// A Failure is an action's latest error, and the time of its next try.
type Failure struct {
	Wait
	// Count is the number of failures in a row. It is zero for an action that
	// succeeded, but must not be repeated before the runtime shows its result.
	Count       int
	At, RetryAt time.Time
}

// A Wait says why something has not happened yet. Its reason is one of the
// kubelet's, since tools match on those; its message is the real cause.
type Wait struct {
	Reason  string `json:"reason"`
	Message string `json:"message,omitempty"`
}

// The reasons for which a container waits.
const (
	ContainerCreating          = "ContainerCreating"
	PodInitializing            = "PodInitializing"
	CrashLoopBackOff           = "CrashLoopBackOff"
	ErrImagePull               = "ErrImagePull"
	ImagePullBackOff           = "ImagePullBackOff"
	ErrImageNeverPull          = "ErrImageNeverPull"
	InvalidImageName           = "InvalidImageName"
	ImageInspectError          = "ImageInspectError"
	CreateContainerConfigError = "CreateContainerConfigError"
	CreateContainerError       = "CreateContainerError"
	RunContainerError          = "RunContainerError"
)

// A WaitError is an error that names the reason for which a container waits.
type WaitError struct {
	Reason string
	Err    error
}

func (e *WaitError) Error() string { return e.Err.Error() }
func (e *WaitError) Unwrap() error { return e.Err }

// Waitf returns a [WaitError].
func Waitf(reason, format string, args ...any) error {
	return &WaitError{reason, fmt.Errorf(format, args...)}
}
