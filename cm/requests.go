package cm

import (
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	helpers "k8s.io/component-helpers/resource"

	"deckhand/cm/internal/device"
	"deckhand/cm/internal/ledger"
	"deckhand/cm/internal/memory"
	"deckhand/cm/internal/qos"
)

// QOSClass returns a pod's quality of service class.
func QOSClass(pod *v1.Pod) v1.PodQOSClass { return qos.Class(pod) }

// IsCritical reports whether a pod is static or has a system priority.
func IsCritical(pod *v1.Pod) bool { return qos.IsCritical(pod) }

// PodRequests returns what admission counts against the node for a pod: its peak
// requests with overhead, and one of the resource "pods". It leaves out extended
// resources that a ResourceClaim serves. The caller may modify the result.
func PodRequests(pod *v1.Pod) v1.ResourceList { return resourceList(countedRequests(pod)) }

func countedRequests(pod *v1.Pod) qos.Amounts {
	requests := qos.Requests(pod)
	requests[v1.ResourcePods] = 1
	return requests
}

// staticPoliciesApply reports whether the static CPU and memory policies pin a pod's containers.
func staticPoliciesApply(pod *v1.Pod) bool {
	return qos.Class(pod) == v1.PodQOSGuaranteed && !helpers.IsPodLevelResourcesSet(pod)
}

// exclusiveRequestsLocked returns what a pod's containers are due to have to
// themselves. One that is running requests nothing, as it keeps what it started
// with, and nor does an init container that has done its work.
func (st *state) exclusiveRequestsLocked(pod *v1.Pod, inventory device.Inventory) []ledger.Request {
	p := st.pods[pod.UID]
	pinned := staticPoliciesApply(pod)
	var requests []ledger.Request
	for c := range qos.Containers(pod) {
		request := ledger.Request{Container: c.Name, Init: qos.IsInit(pod, c)}
		if p != nil && (p.containers[c.Name] != nil || request.Init && p.initDone) {
			requests = append(requests, request)
			continue
		}
		for name, amount := range qos.AmountsOf(c.Resources.Limits) {
			switch {
			case amount <= 0, qos.IsClaimed(pod, name):
			case inventory.Has(name):
				if request.Devices == nil {
					request.Devices = map[v1.ResourceName]int{}
				}
				request.Devices[name] = int(amount)
			case pinned && name == v1.ResourceCPU && st.ledger.CPU.Static && amount%1000 == 0:
				request.CPUs = int(amount / 1000)
			case pinned && (name == v1.ResourceMemory || isHugePages(name)) && st.ledger.Memory.Static:
				if request.Memory == nil {
					request.Memory = memory.Amounts{}
				}
				request.Memory[name] = amount
			}
		}
		requests = append(requests, request)
	}
	return requests
}

// anyUnmet reports whether the assignments leave a part of the requests unmet.
func anyUnmet(requests []ledger.Request, assignments ledger.Assignments) bool {
	return slices.ContainsFunc(requests, func(r ledger.Request) bool { return !r.Unmet(assignments.Of(r.Container)).IsZero() })
}

// absentPlugin names a resource that is still to be assigned and whose device
// plugin is not running. It returns "" if there is none.
func absentPlugin(requests []ledger.Request, assignments ledger.Assignments, inventory device.Inventory) v1.ResourceName {
	for _, r := range requests {
		unmet := r.Unmet(assignments.Of(r.Container))
		for _, name := range slices.Sorted(maps.Keys(unmet.Devices)) {
			if inventory[name].Presence != device.Present {
				return name
			}
		}
	}
	return ""
}
