package cm

import (
	"context"
	"errors"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/klog/v2"

	"deckhand/cm/internal/ledger"
	"deckhand/cm/internal/qos"
)

// This file has the Manager's methods that concern one pod, in the order of its life.

var errNotAdmitted = errors.New("the pod holds no resources on this node")

// Admit reserves a new pod's resources, all or none. Its error is a
// [*Rejection]. The node, which may be nil, gives the extended resources that
// have no plugin. If a device plugin that the pod needs is not running, Prepare
// decides on the pod's exclusive resources.
func (m *Manager) Admit(pod *v1.Pod, node *v1.Node) error {
	if rejection := m.admitter.admit(pod, node); rejection != nil {
		return rejection
	}
	return nil
}

// Fit is Admit as a dry run: it returns what the pod's containers would be
// assigned, and changes nothing. A plugin may later prefer other devices on the
// same NUMA nodes. The replaced pods count as ended, as the predecessor of an
// edited static pod does.
func (m *Manager) Fit(pod *v1.Pod, node *v1.Node, replaced ...types.UID) ([]Assignment, error) {
	var assignments ledger.Assignments
	var rejection *Rejection
	m.store.with(func(st *state) { assignments, rejection = m.admitter.fitLocked(st, pod, node, replaced) })
	if rejection != nil {
		return nil, rejection
	}
	return assignments, nil
}

// Exclusive names the resources of which a new pod gets a part to itself: its
// devices, and under the static policies cpu and memory, which stands for huge pages too.
func (m *Manager) Exclusive(pod *v1.Pod) sets.Set[v1.ResourceName] {
	names := sets.New[v1.ResourceName]()
	m.store.with(func(st *state) {
		for _, request := range st.exclusiveRequestsLocked(pod, m.admitter.devices.Inventory()) {
			if request.CPUs > 0 {
				names.Insert(v1.ResourceCPU)
			}
			if len(request.Memory) > 0 {
				names.Insert(v1.ResourceMemory)
			}
			for name := range request.Devices {
				names.Insert(name)
			}
		}
	})
	return names
}

// Pinned counts the containers of a new pod that ask for exclusive CPUs, and for memory on chosen NUMA nodes.
func (m *Manager) Pinned(pod *v1.Pod) (cpus, memory int) {
	if !m.config.cpus.Static && !m.config.memory.Static {
		return 0, 0
	}
	m.store.with(func(st *state) {
		for _, request := range st.exclusiveRequestsLocked(pod, nil) {
			cpus += min(request.CPUs, 1)
			memory += min(len(request.Memory), 1)
		}
	})
	return cpus, memory
}

// Victims returns the pods to preempt so that a critical pod can be admitted. It
// spares Guaranteed pods before Burstable ones, and those before BestEffort ones.
// It returns none if the pod is not critical, fits already, or would still not fit.
func (m *Manager) Victims(pod *v1.Pod, node *v1.Node) (victims []*v1.Pod) {
	if qos.IsCritical(pod) {
		m.store.with(func(st *state) { victims = m.admitter.podsToPreemptLocked(st, pod, node) })
	}
	return victims
}

// Adopt takes on a pod that was admitted before the agent started, with what it
// holds, whether or not that would be admitted today. running is all its running
// containers. If it is nil they are not known, and those that Start found stand.
func (m *Manager) Adopt(pod *v1.Pod, running []Container) { m.adopter.adopt(pod, running) }

// Prepare readies a pod for a sandbox: its devices, checkpoint, cgroup and claims.
// It waits for plugins and retries until ctx ends, and tells waiting why. A
// [*Rejection] is final; after any other error it may be called again.
func (m *Manager) Prepare(ctx context.Context, pod *v1.Pod, waiting func(cause string)) error {
	p := m.store.admitted(pod.UID)
	if p == nil {
		return errNotAdmitted
	}
	m.cgroups.forgetLimits(p) // The cgroup may have gone with the last sandbox.
	if err := m.allocator.allocatePod(ctx, p, waiting); err != nil {
		return err
	}
	if err := m.applyAllocation(ctx, p); err != nil {
		return err
	}
	return m.claims.prepare(ctx, p, pod, waiting)
}

// applyAllocation writes what a pod has been allocated to its checkpoint, to the
// device checkpoint and to its cgroup. It writes only what has changed.
func (m *Manager) applyAllocation(ctx context.Context, p *podState) error {
	if err := m.checkpoints.save(m.store, p); err != nil {
		return err
	}
	m.publisher.publishDevicesOf(ctx, p.uid)
	return m.cgroups.ensurePodCgroup(ctx, p, onlyRaise)
}

// CgroupParent returns the path of a pod's cgroup within a hierarchy, or "" if
// cgroupsPerQOS is off.
func (m *Manager) CgroupParent(pod *v1.Pod) string { return m.cgroups.podPath(pod) }

// ContainerCgroup returns the path of the cgroup of a pod's container or
// sandbox, or "" if it has none.
func (m *Manager) ContainerCgroup(pod *v1.Pod, id string) string {
	path, _ := m.cgroups.containerPath(pod, id) // Those who read metrics ask again.
	return path
}

// SandboxResources returns the resources for a pod's sandbox configuration.
func (m *Manager) SandboxResources(pod *v1.Pod) (resources, overhead *cri.LinuxContainerResources) {
	return sandboxResources(m.config, m.store, pod)
}

// DeviceEnvironment returns the variables that device plugins set for a
// container. Its command, arguments and subPathExpr may refer to them. If a
// restart has lost a plugin's response, it calls Allocate again.
func (m *Manager) DeviceEnvironment(ctx context.Context, pod *v1.Pod, c *v1.Container) (map[string]string, error) {
	p := m.store.admitted(pod.UID)
	if p == nil {
		return nil, errNotAdmitted
	}
	if containerOf(pod, c.Name) == nil { // An ephemeral container has no devices.
		return nil, nil
	}
	if err := m.allocator.allocateContainer(ctx, p, c.Name); err != nil {
		return nil, err
	}
	return deviceEnvironment(m.store.assignments(p.uid).Of(c.Name)), nil
}

// ConfigureContainer adds a container's limits, CPUs, memory nodes and devices
// to its configuration, in which the pod's own variables and mounts win. Call
// it just before each creation: it also makes the plugins' PreStartContainer calls.
func (m *Manager) ConfigureContainer(ctx context.Context, pod *v1.Pod, c *v1.Container, config *cri.ContainerConfig) error {
	p := m.store.admitted(pod.UID)
	if p == nil {
		return errNotAdmitted
	}
	ephemeral := m.containers.beginInstance(p, c)
	// After Prepare these steps have nothing to do, unless a restart or a resize came between.
	if !ephemeral {
		if err := m.allocator.allocateContainer(ctx, p, c.Name); err != nil {
			return err
		}
		if err := m.applyAllocation(ctx, p); err != nil {
			return err
		}
		if len(c.Resources.Claims) > 0 || pod.Status.ExtendedResourceClaimStatus != nil {
			if err := m.claims.tryPrepare(ctx, p); err != nil {
				return err
			}
		}
	}
	return m.containers.configure(ctx, p, c, config)
}

// ContainerCreated is called between a container's creation and its start. For
// one with exclusive CPUs, it returns once other containers have left them.
func (m *Manager) ContainerCreated(ctx context.Context, uid types.UID, name, id string) error {
	p := m.store.admitted(uid)
	if p == nil {
		return errNotAdmitted
	}
	c, exclusiveCPUs := m.containers.created(p, name, id)
	if len(exclusiveCPUs) > 0 {
		return m.pool.awaitVacated(ctx, exclusiveCPUs)
	}
	return m.pool.updateBeforeStart(ctx, c, id)
}

// ContainerStarted says that a container runs. Only from then on is it updated,
// since a runtime can lose an update that crosses the start.
func (m *Manager) ContainerStarted(uid types.UID, name, id string) {
	m.containers.started(uid, name, id)
}

// ContainerEnded says that a container no longer runs. It keeps its CPUs, memory
// and devices for its next instance.
func (m *Manager) ContainerEnded(uid types.UID, name, id string) { m.containers.ended(uid, name, id) }

// UpdatePod records the newest spec of an admitted pod. If the spec asks for a
// resize that fits, the resize is allocated; see [Manager.Resizing].
func (m *Manager) UpdatePod(pod *v1.Pod) { m.resizer.updatePod(pod) }

// AllocatedPod returns the pod to run: the spec that UpdatePod last recorded,
// with the resources that are allocated to it. For a pod that is not admitted
// it returns its argument. It changes nothing.
func (m *Manager) AllocatedPod(pod *v1.Pod) *v1.Pod {
	allocated := pod
	m.store.with(func(st *state) {
		if p := st.admittedLocked(pod.UID); p != nil {
			allocated = p.allocated
		}
	})
	return allocated
}

// Resizing returns what is left to do of a pod's resize.
func (m *Manager) Resizing(uid types.UID) Resizing { return m.resizer.remaining(uid) }

// Actuate makes one attempt to put a pod's allocated resources in force. The
// pod's cgroup grows first and shrinks last, and containers shrink before any
// grows, so that none is squeezed on the way. The sandbox id may be empty.
func (m *Manager) Actuate(ctx context.Context, uid types.UID, sandboxID string) error {
	return m.resizer.actuate(ctx, uid, sandboxID)
}

// UpdateStatus adds to a pod's status the resize conditions, what its containers
// are allocated and run with, and the health of their devices. A released pod
// is described by its spec. It writes to the elements of the container lists.
func (m *Manager) UpdateStatus(pod *v1.Pod, status *v1.PodStatus) { m.status.update(pod, status) }

// Release gives back all that a pod holds; its containers must have ended. It
// kills any process that is left in the pod's cgroup, and frees the ledger. Then
// it retries until the pod's claims are unprepared or ctx ends. The pod need not be known.
func (m *Manager) Release(ctx context.Context, uid types.UID) error {
	if !m.config.SharesMachine || m.store.known(uid) {
		m.cgroups.killLeftoverProcesses(ctx, uid)
	}
	var p *podState
	m.store.with(func(st *state) {
		p = st.removePodLocked(uid)
		m.resizer.retryPendingLocked(st)
	})
	m.store.changed.Fire()
	m.store.devicesChanged.Fire()
	if p != nil {
		if err := m.checkpoints.remove(p); err != nil { // A read-only disk must not keep the pod from ending.
			klog.FromContext(ctx).Error(err, "Could not remove the record of a pod's resources", "podUID", uid)
		}
	}
	return m.claims.unprepare(ctx, uid, p)
}

// RemoveCgroup deletes a released pod's cgroup. It fails while a process is in it.
func (m *Manager) RemoveCgroup(uid types.UID) error { return m.cgroups.removePodCgroup(uid) }
