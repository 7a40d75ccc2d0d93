package plan

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"deckhand/agent/internal/podstate"
	"deckhand/cm"
)

// Status returns the agent's part of a pod's API status, given the plan that
// was made from the same input. It holds no condition that another component
// owns, such as a readiness gate's.
func Status(in *Input, plan Plan) v1.PodStatus {
	p := newPlanner(in)
	p.plan = plan
	status := v1.PodStatus{
		ObservedGeneration: in.Pod.Generation,
		Phase:              p.phase(),
		QOSClass:           cm.QOSClass(in.Pod),
	}
	if !in.Checkpoint.StartTime.IsZero() {
		status.StartTime = new(apiTime(in.Checkpoint.StartTime))
	}
	if termination := in.Checkpoint.Termination; termination != nil && podstate.Terminal(status.Phase) {
		status.Reason, status.Message = cmp.Or(termination.Reason, in.Previous.Reason), cmp.Or(termination.Message, in.Previous.Message)
		// kubectl shows a container's reason in place of the pod's, which would hide
		// why the pod was rejected. The kubelet reports no containers either.
		if termination.Cause == podstate.Rejected && len(in.Observed.Instances) == 0 {
			return status
		}
	}
	SetAddresses(&status, PodIPs(in.Pod, p.sandbox, in.Node.IPs), in.Node.IPs)
	if status.PodIP == "" {
		status.PodIP, status.PodIPs = in.Previous.PodIP, in.Previous.PodIPs // A stopped pod is known by its last address.
	}
	for _, c := range p.containers {
		list := &status.ContainerStatuses
		switch c.Role {
		case podstate.Init, podstate.Sidecar:
			list = &status.InitContainerStatuses
		case podstate.Ephemeral:
			list = &status.EphemeralContainerStatuses
		}
		*list = append(*list, p.containerStatus(c))
	}
	byName := func(a, b v1.ContainerStatus) int { return cmp.Compare(a.Name, b.Name) }
	slices.SortFunc(status.ContainerStatuses, byName)
	slices.SortFunc(status.EphemeralContainerStatuses, byName)
	status.Conditions = p.conditions(&status)
	return status
}

// apiTime rounds down to a second, as the API server does. A status that is read
// back then equals the one that was written, and causes no second write.
func apiTime(t time.Time) metav1.Time { return metav1.NewTime(t.Truncate(time.Second)) }

// terminal reports whether the pod has stopped and given back its resources.
func (p *planner) terminal() bool { return p.plan.Stage >= podstate.Stopped }

// phase goes back only from Running to Pending, while init containers run anew. It turns terminal only
// once the pod's resources are released, so that a replacement which a controller then creates is admitted.
func (p *planner) phase() v1.PodPhase {
	if podstate.Terminal(p.Previous.Phase) {
		return p.Previous.Phase
	}
	allRan, allSucceeded := true, true
	for _, c := range p.containers {
		if c.Role == podstate.App {
			instance := p.Observed.LatestStarted(c.Name)
			allRan = allRan && instance != nil && (instance.Attempt > 0 || instance.State != podstate.Running || !p.inPostStart(c))
			allSucceeded = allSucceeded && instance != nil && instance.ExitCode == 0
		}
	}
	initializing := slices.ContainsFunc(p.containers, func(c podstate.Container) bool { return c.Role == podstate.Init && !p.initDone(c) })
	active := p.sandbox != nil && p.Checkpoint.Termination == nil
	switch {
	case p.terminal() && allSucceeded && !p.Checkpoint.Termination.Fails():
		return v1.PodSucceeded
	case p.terminal():
		return v1.PodFailed
	case initializing && (active || p.Previous.Phase == v1.PodPending):
		return v1.PodPending
	case allRan || p.Previous.Phase == v1.PodRunning:
		return v1.PodRunning
	}
	return v1.PodPending
}

// SetAddresses writes a pod's and its node's addresses into a status.
func SetAddresses(status *v1.PodStatus, podIPs, nodeIPs []string) {
	status.HostIP, status.HostIPs, status.PodIP, status.PodIPs = "", nil, "", nil
	for _, ip := range nodeIPs {
		status.HostIP, status.HostIPs = nodeIPs[0], append(status.HostIPs, v1.HostIP{IP: ip})
	}
	for _, ip := range podIPs {
		status.PodIP, status.PodIPs = podIPs[0], append(status.PodIPs, v1.PodIP{IP: ip})
	}
}

// PodIPs returns a pod's addresses, one for each IP family. The family of the
// node's first address comes first. The sandbox may be nil.
func PodIPs(pod *v1.Pod, sandbox *podstate.Sandbox, nodeIPs []string) []string {
	if pod.Spec.HostNetwork {
		return nodeIPs
	}
	if sandbox == nil {
		return nil
	}
	sixFirst := false
	if len(nodeIPs) > 0 {
		node, err := netip.ParseAddr(nodeIPs[0])
		sixFirst = err == nil && node.Is6()
	}
	var ips []string
	for _, six := range []bool{sixFirst, !sixFirst} {
		for _, text := range sandbox.IPs {
			if ip, err := netip.ParseAddr(text); err == nil && ip.Unmap().Is6() == six {
				ips = append(ips, ip.Unmap().String())
				break
			}
		}
	}
	return ips
}
