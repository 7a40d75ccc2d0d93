package podstate

import (
	"iter"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"
)

// A Source is where pods come from.
type Source string

// The sources, named as in [AnnotationSource].
const (
	FromAPI  Source = "api"
	FromFile Source = "file"
	FromURL  Source = "http"
	// FromWorkload is the source of the pods of Deployments and the like, on a node with no cluster.
	FromWorkload Source = "workload"
)

// An Origin says where one pod came from.
type Origin struct {
	Source Source `json:"source,omitempty"`
	File   string `json:"file,omitempty"` // of a pod from the manifest folder
	Hash   string `json:"hash,omitempty"` // of a static pod's manifest
}

// Static reports whether the pod comes from a manifest, directly or through a
// workload, so that no API server keeps its status.
func (o Origin) Static() bool {
	return o.Source == FromFile || o.Source == FromURL || o.Source == FromWorkload
}

// A Role is the part that a container plays in its pod.
type Role int

// The roles of a [Container].
const (
	App Role = iota
	Init
	Sidecar
	Ephemeral
)

// A Container is one container's spec with its role.
type Container struct {
	*v1.Container
	Role   Role
	Target string // the container whose processes an ephemeral one sees
}

// HasPostStart reports whether the container has a postStart hook.
func (c Container) HasPostStart() bool { return c.Lifecycle != nil && c.Lifecycle.PostStart != nil }

// Containers yields init containers and sidecars, then app containers, then
// ephemeral ones, each in the order of the spec.
func Containers(pod *v1.Pod) iter.Seq[Container] {
	return func(yield func(Container) bool) {
		for i := range pod.Spec.InitContainers {
			c := Container{Container: &pod.Spec.InitContainers[i], Role: Init}
			if ptr.Deref(c.RestartPolicy, "") == v1.ContainerRestartPolicyAlways {
				c.Role = Sidecar
			}
			if !yield(c) {
				return
			}
		}
		for i := range pod.Spec.Containers {
			if !yield(Container{Container: &pod.Spec.Containers[i], Role: App}) {
				return
			}
		}
		for i := range pod.Spec.EphemeralContainers {
			e := &pod.Spec.EphemeralContainers[i]
			if !yield(Container{(*v1.Container)(&e.EphemeralContainerCommon), Ephemeral, e.TargetContainerName}) {
				return
			}
		}
	}
}

// ContainerNamed finds a container of any role.
func ContainerNamed(pod *v1.Pod, name string) (Container, bool) {
	for c := range Containers(pod) {
		if c.Name == name {
			return c, true
		}
	}
	return Container{}, false
}

// EventObject returns what an event about the named container refers to: the pod, if
// it has no such container.
func EventObject(pod *v1.Pod, container string) runtime.Object {
	c, found := ContainerNamed(pod, container)
	if !found {
		return pod
	}
	list := [...]string{App: "containers", Init: "initContainers", Sidecar: "initContainers", Ephemeral: "ephemeralContainers"}[c.Role]
	return &v1.ObjectReference{
		APIVersion: "v1", Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID,
		ResourceVersion: pod.ResourceVersion, FieldPath: "spec." + list + "{" + container + "}",
	}
}

// GracePeriod returns how long the pod's containers get to stop, unless a
// deletion or a probe says otherwise.
func GracePeriod(pod *v1.Pod) time.Duration {
	return Seconds(ptr.Deref(pod.Spec.TerminationGracePeriodSeconds, v1.DefaultTerminationGracePeriodSeconds))
}

// StopSignal returns the signal that a container's lifecycle.stopSignal names. It
// is zero, the runtime's default, if the field is unset or the signal unknown.
func StopSignal(c *v1.Container) (signal cri.Signal, set bool) {
	if c.Lifecycle == nil || c.Lifecycle.StopSignal == nil {
		return 0, false
	}
	name := strings.NewReplacer("+", "PLUS", "-", "MINUS").Replace(string(*c.Lifecycle.StopSignal))
	return cri.Signal(cri.Signal_value["SIGNAL_"+name]), true
}

// Seconds turns a spec's count of seconds into a duration. It saturates at a
// century, so that a huge grace period cannot overflow into none.
func Seconds(n int64) time.Duration {
	const century = 100 * 365 * 24 * 3600
	return time.Duration(min(max(n, 0), century)) * time.Second
}

// Terminal reports whether a phase is final.
func Terminal(phase v1.PodPhase) bool { return phase == v1.PodSucceeded || phase == v1.PodFailed }

// Condition returns the condition of that type, or nil.
func Condition(status *v1.PodStatus, kind v1.PodConditionType) *v1.PodCondition {
	for i := range status.Conditions {
		if status.Conditions[i].Type == kind {
			return &status.Conditions[i]
		}
	}
	return nil
}

// ContainerStatus returns the status of a container of any role, or nil.
func ContainerStatus(status *v1.PodStatus, name string) *v1.ContainerStatus {
	for _, list := range [][]v1.ContainerStatus{status.InitContainerStatuses, status.ContainerStatuses, status.EphemeralContainerStatuses} {
		for i := range list {
			if list[i].Name == name {
				return &list[i]
			}
		}
	}
	return nil
}
