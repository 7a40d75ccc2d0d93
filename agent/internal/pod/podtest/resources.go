package podtest

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	api "k8s.io/cri-api/pkg/apis/runtime/v1"

	"deckhand/cm"
)

// CPUs is the size of the node.
const CPUs = 4

// Resources is a container manager that counts whole CPUs. It also has one device
// of every resource under example.com. Its zero value is an empty node.
type Resources struct {
	noCgroups
	mu   sync.Mutex
	pods map[types.UID]*v1.Pod
}

func cpusOf(pod *v1.Pod) int64 {
	requests := cm.PodRequests(pod)
	return requests.Cpu().Value()
}

func cpuList(count int64) v1.ResourceList {
	return v1.ResourceList{v1.ResourceCPU: *resource.NewQuantity(count, resource.DecimalSI)}
}

// missing returns how many CPUs the node lacks for a pod, and the admitted pods by UID.
func (r *Resources) missing(pod *v1.Pod) (cpus int64, admitted []*v1.Pod) {
	r.mu.Lock()
	defer r.mu.Unlock()
	cpus = cpusOf(pod) - CPUs
	for _, uid := range slices.Sorted(maps.Keys(r.pods)) {
		cpus += cpusOf(r.pods[uid])
		admitted = append(admitted, r.pods[uid])
	}
	return cpus, admitted
}

// Allocatable returns the node's CPUs.
func (*Resources) Allocatable() v1.ResourceList { return cpuList(CPUs) }

// Exclusive names a pod's devices.
func (*Resources) Exclusive(pod *v1.Pod) sets.Set[v1.ResourceName] {
	names := sets.New[v1.ResourceName]()
	for name := range cm.PodRequests(pod) {
		if strings.HasPrefix(string(name), "example.com/") {
			names.Insert(name)
		}
	}
	return names
}

// Fit rejects a pod for which too few CPUs are free, or whose device is taken.
func (r *Resources) Fit(pod *v1.Pod, _ *v1.Node, gone ...types.UID) ([]cm.Assignment, error) {
	missing, admitted := r.missing(pod)
	for _, other := range admitted {
		if slices.Contains(gone, other.UID) {
			missing -= cpusOf(other)
		} else if r.Exclusive(pod).Intersection(r.Exclusive(other)).Len() > 0 {
			return nil, &cm.Rejection{Reason: "UnexpectedAdmissionError", Message: "its device is taken"}
		}
	}
	if missing > 0 {
		return nil, &cm.Rejection{Reason: "OutOfcpu", Message: "too few CPUs", Insufficient: cpuList(missing)}
	}
	return nil, nil
}

// Admit reserves a pod's CPUs if they fit.
func (r *Resources) Admit(pod *v1.Pod, node *v1.Node) error {
	_, err := r.Fit(pod, node)
	if err == nil {
		r.Adopt(pod, nil)
	}
	return err
}

// Adopt reserves a pod's CPUs whether or not they fit.
func (r *Resources) Adopt(pod *v1.Pod, _ []cm.Container) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.pods == nil {
		r.pods = map[types.UID]*v1.Pod{}
	}
	r.pods[pod.UID] = pod
}

// Release frees a pod's CPUs.
func (r *Resources) Release(_ context.Context, uid types.UID) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.pods, uid)
	return nil
}

// Victims picks ordinary pods, in the order of their UIDs, until the pod would fit.
func (r *Resources) Victims(pod *v1.Pod, _ *v1.Node) (victims []*v1.Pod) {
	missing, admitted := r.missing(pod)
	for _, other := range admitted {
		if missing > 0 && !cm.IsCritical(other) {
			victims = append(victims, other)
			missing -= cpusOf(other)
		}
	}
	return victims
}

// noCgroups is the rest of the container manager, which does nothing here.
type noCgroups struct{}

func (noCgroups) PodsOnNode() []types.UID                                           { return nil }
func (noCgroups) UpdatePod(*v1.Pod)                                                 {}
func (noCgroups) AllocatedPod(pod *v1.Pod) *v1.Pod                                  { return pod }
func (noCgroups) Resizing(types.UID) cm.Resizing                                    { return cm.Resizing{} }
func (noCgroups) CgroupParent(*v1.Pod) string                                       { return "" }
func (noCgroups) ContainerStarted(types.UID, string, string)                        {}
func (noCgroups) ContainerEnded(types.UID, string, string)                          {}
func (noCgroups) UpdateStatus(*v1.Pod, *v1.PodStatus)                               {}
func (noCgroups) Prepare(context.Context, *v1.Pod, func(string)) error              { return nil }
func (noCgroups) ContainerCreated(context.Context, types.UID, string, string) error { return nil }
func (noCgroups) Actuate(context.Context, types.UID, string) error                  { return nil }
func (noCgroups) RemoveCgroup(types.UID) error                                      { return nil }
func (noCgroups) SandboxResources(*v1.Pod) (_, _ *api.LinuxContainerResources)      { return nil, nil }

func (noCgroups) DeviceEnvironment(context.Context, *v1.Pod, *v1.Container) (map[string]string, error) {
	return nil, nil
}

func (noCgroups) ConfigureContainer(context.Context, *v1.Pod, *v1.Container, *api.ContainerConfig) error {
	return nil
}
