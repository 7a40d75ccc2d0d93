package status

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"deckhand/agent/internal/podstate"
)

// ownedCondition reports whether the agent alone writes a condition, and so
// removes it when it no longer holds. It also writes DisruptionTarget, but
// never removes it.
func ownedCondition(kind v1.PodConditionType) bool {
	return slices.Contains([]v1.PodConditionType{
		v1.PodReadyToStartContainers, v1.PodInitialized, v1.PodReady, v1.ContainersReady, v1.PodScheduled,
		v1.PodResizePending, v1.PodResizeInProgress, v1.AllContainersRestarting,
	}, kind)
}

// A statusPatch is the fields of a status that the agent owns, as a strategic
// merge patch. Most are not omitted when empty, since that is how a patch clears one.
// An address and its list are omitted together: the server refuses a status in which they disagree.
type statusPatch struct {
	ObservedGeneration         int64                    `json:"observedGeneration"`
	Phase                      v1.PodPhase              `json:"phase"`
	Reason                     string                   `json:"reason"`
	Message                    string                   `json:"message"`
	HostIP                     string                   `json:"hostIP,omitempty"`
	PodIP                      string                   `json:"podIP,omitempty"`
	QOSClass                   v1.PodQOSClass           `json:"qosClass"`
	InitContainerStatuses      []v1.ContainerStatus     `json:"initContainerStatuses"`
	ContainerStatuses          []v1.ContainerStatus     `json:"containerStatuses"`
	EphemeralContainerStatuses []v1.ContainerStatus     `json:"ephemeralContainerStatuses"`
	AllocatedResources         v1.ResourceList          `json:"allocatedResources,omitempty"`
	Resources                  *v1.ResourceRequirements `json:"resources,omitempty"`
	StartTime                  json.Marshaler           `json:"startTime,omitempty"`
	HostIPs                    []address                `json:"hostIPs,omitempty"`
	PodIPs                     []address                `json:"podIPs,omitempty"`
	Conditions                 []conditionPatch         `json:"conditions,omitempty"`
}

type address struct {
	IP    string `json:"ip,omitempty"`
	Patch string `json:"$patch,omitempty"`
}

type conditionPatch struct {
	v1.PodCondition
	Reason  string `json:"reason"`
	Message string `json:"message"`
	Patch   string `json:"$patch,omitempty"`
}

func ownedFields(s *v1.PodStatus) statusPatch {
	o := statusPatch{
		ObservedGeneration: s.ObservedGeneration, Phase: s.Phase, Reason: s.Reason, Message: s.Message,
		HostIP: s.HostIP, PodIP: s.PodIP, QOSClass: s.QOSClass, AllocatedResources: s.AllocatedResources, Resources: s.Resources,
		InitContainerStatuses: s.InitContainerStatuses, ContainerStatuses: s.ContainerStatuses, EphemeralContainerStatuses: s.EphemeralContainerStatuses,
	}
	if s.StartTime != nil {
		o.StartTime = s.StartTime
	}
	for _, ip := range s.HostIPs {
		o.HostIPs = append(o.HostIPs, address{IP: ip.IP})
	}
	for _, ip := range s.PodIPs {
		o.PodIPs = append(o.PodIPs, address{IP: ip.IP})
	}
	return o
}

// containsOwnedStatus reports whether other agrees with own in all the fields and
// conditions that the agent owns, and has no such condition that own lacks.
func containsOwnedStatus(own, other *v1.PodStatus) bool {
	for _, c := range other.Conditions {
		if ownedCondition(c.Type) && podstate.Condition(own, c.Type) == nil && len(own.Conditions) > 0 {
			return false
		}
	}
	for _, c := range own.Conditions {
		remoteCondition := podstate.Condition(other, c.Type)
		if ownedCondition(c.Type) && (remoteCondition == nil || remoteCondition.Status != c.Status || remoteCondition.Reason != c.Reason ||
			remoteCondition.Message != c.Message || remoteCondition.ObservedGeneration != c.ObservedGeneration) {
			return false
		}
	}
	return equality.Semantic.DeepEqual(ownedFields(own), ownedFields(other))
}

// upToDate reports whether the API server has the local status. The server may
// drop fields, so after a write it is enough that neither side has changed since.
func (v *podState) upToDate() bool {
	local, remote := &v.local.Status, &v.remote.Status
	if v.sent == nil {
		return containsOwnedStatus(local, remote)
	}
	localUnchanged := v.sent == local || containsOwnedStatus(local, v.sent)
	return localUnchanged && (v.stored == remote || containsOwnedStatus(v.stored, remote))
}

// keepingTerminated returns a copy of v in which each container that the API server's refusal
// will not let leave "terminated" is as the server has it, and whether there is any such.
func (v *podState) keepingTerminated(refusal error) (kept podState, differs bool) {
	status, ok := errors.AsType[*apierrors.StatusError](refusal)
	if !ok || status.ErrStatus.Details == nil {
		return *v, false
	}
	kept = *v
	kept.local = v.local.DeepCopy()
	remote := &v.remote.Status
	for list, stored := range map[string][]v1.ContainerStatus{"initContainerStatuses": remote.InitContainerStatuses,
		"containerStatuses": remote.ContainerStatuses, "ephemeralContainerStatuses": remote.EphemeralContainerStatuses} {
		for i, container := range stored { // The server counts in its own list.
			field := fmt.Sprintf("status.%s[%d].state", list, i)
			refused := slices.ContainsFunc(status.ErrStatus.Details.Causes, func(c metav1.StatusCause) bool { return c.Field == field })
			if local := podstate.ContainerStatus(&kept.local.Status, container.Name); refused && local != nil && container.State.Terminated != nil {
				*local, differs = container, true
			}
		}
	}
	return kept, differs
}

// patch returns the status patch, which leaves alone whatever others wrote. It
// carries the UID, so it cannot apply to a new pod with the same name.
func (v *podState) patch() []byte {
	var body struct {
		Metadata struct {
			UID string `json:"uid"`
		} `json:"metadata"`
		Status statusPatch `json:"status"`
	}
	local, remote := &v.local.Status, &v.remote.Status
	o := ownedFields(local)
	for _, list := range []*[]address{&o.HostIPs, &o.PodIPs} {
		if len(*list) > 0 {
			*list = append(*list, address{Patch: "replace"})
		}
	}
	if remote.QOSClass != "" {
		o.QOSClass = remote.QOSClass // It cannot change.
	}
	for _, c := range local.Conditions {
		if remoteCondition := podstate.Condition(remote, c.Type); remoteCondition != nil && remoteCondition.Status == c.Status {
			c.LastTransitionTime = remoteCondition.LastTransitionTime // After a restart, only the mirror pod still has the real time.
		}
		o.Conditions = append(o.Conditions, conditionPatch{PodCondition: c, Reason: c.Reason, Message: c.Message})
	}
	for _, c := range remote.Conditions {
		if ownedCondition(c.Type) && len(local.Conditions) > 0 && podstate.Condition(local, c.Type) == nil {
			o.Conditions = append(o.Conditions, conditionPatch{PodCondition: v1.PodCondition{Type: c.Type}, Patch: "delete"})
		}
	}
	body.Metadata.UID = string(v.remote.UID)
	body.Status = o
	patch, _ := json.Marshal(body) // API types always encode.
	return patch
}
