package expansion

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// setExpanded records that a resize has ended.
func setExpanded(c *v1.PersistentVolumeClaimStatus, size resource.Quantity) {
	c.Capacity[v1.ResourceStorage] = size
	delete(c.AllocatedResourceStatuses, v1.ResourceStorage)
	c.Conditions = slices.DeleteFunc(c.Conditions, func(c v1.PersistentVolumeClaimCondition) bool {
		return slices.Contains([]v1.PersistentVolumeClaimConditionType{v1.PersistentVolumeClaimResizing, v1.PersistentVolumeClaimFileSystemResizePending,
			v1.PersistentVolumeClaimControllerResizeError, v1.PersistentVolumeClaimNodeResizeError}, c.Type)
	})
}

// setResizeError adds the condition NodeResizeError, or changes its message.
func setResizeError(c *v1.PersistentVolumeClaimStatus, message string) {
	i := slices.IndexFunc(c.Conditions, func(c v1.PersistentVolumeClaimCondition) bool {
		return c.Type == v1.PersistentVolumeClaimNodeResizeError
	})
	if i < 0 {
		i = len(c.Conditions)
		c.Conditions = append(c.Conditions, v1.PersistentVolumeClaimCondition{
			Type: v1.PersistentVolumeClaimNodeResizeError, Status: v1.ConditionTrue, LastTransitionTime: metav1.Now()})
	}
	c.Conditions[i].Message = message
}

// setResizeStatus changes allocatedResourceStatuses, unless the claim's resizer is too
// old to use that field.
func setResizeStatus(c *v1.PersistentVolumeClaimStatus, resizeStatus v1.ClaimResourceStatus) {
	if c.AllocatedResourceStatuses[v1.ResourceStorage] != "" {
		c.AllocatedResourceStatuses[v1.ResourceStorage] = resizeStatus
	}
}

// patchClaimStatus changes a claim's status, unless someone else has changed the claim first.
func (e *Expander) patchClaimStatus(ctx context.Context, claim *v1.PersistentVolumeClaim, change func(*v1.PersistentVolumeClaimStatus)) (*v1.PersistentVolumeClaim, error) {
	changed := claim.Status.DeepCopy()
	change(changed)
	if equality.Semantic.DeepEqual(changed, &claim.Status) {
		return claim, nil
	}
	// A patch, since an update would drop the fields of a newer API server.
	var patch struct {
		Metadata struct {
			ResourceVersion string `json:"resourceVersion"`
		} `json:"metadata"`
		Status struct {
			Capacity       v1.ResourceList                             `json:"capacity"`
			ResizeStatuses map[v1.ResourceName]*v1.ClaimResourceStatus `json:"allocatedResourceStatuses"`
			Conditions     []v1.PersistentVolumeClaimCondition         `json:"conditions"`
		} `json:"status"`
	}
	patch.Metadata.ResourceVersion = claim.ResourceVersion
	patch.Status.Capacity = changed.Capacity
	patch.Status.Conditions = changed.Conditions
	patch.Status.ResizeStatuses = map[v1.ResourceName]*v1.ClaimResourceStatus{v1.ResourceStorage: nil}
	if resizeStatus, ok := changed.AllocatedResourceStatuses[v1.ResourceStorage]; ok {
		patch.Status.ResizeStatuses[v1.ResourceStorage] = &resizeStatus
	}
	data, err := json.Marshal(patch)
	if err == nil {
		claim, err = e.Cluster.Claims(claim.Namespace).Patch(ctx, claim.Name, types.MergePatchType, data, "status")
	}
	if err != nil {
		return nil, fmt.Errorf("report the expansion on the claim: %w", err)
	}
	return claim, nil
}
