// Package expansion does the node's part of a volume's resize, once the controller has done its own. It decides when a
// plugin grows a volume, and reports the progress on the claim. It is the counterpart of the kubelet's node expander.
package expansion

import (
	"context"
	"fmt"
	"slices"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"deckhand/volumemanager/internal/volume"
)

// The resizer sets this on a claim whose driver has nothing to do on the nodes.
const notRequired = "volume.kubernetes.io/node-expansion-not-required"

// An Outcome says what follows from an error of a [Grow].
type Outcome int

const (
	// Failed is shown on the claim, and tried again.
	Failed Outcome = iota
	// Unfinished is tried again, and not shown on the claim, since the work may be going on.
	Unfinished
	// Infeasible waits until the claim asks for another size.
	Infeasible
	// Refused waits until the volume has been unstaged, or has grown further.
	Refused
)

// A Grow makes a mounted volume as large as size. Its Outcome counts only with an error.
type Grow func(ctx context.Context, size resource.Quantity) (Outcome, error)

// An Expander is safe for concurrent use, but relies on its caller to make one call at a time for each volume.
type Expander struct {
	NodeName string
	Cluster  *volume.Cluster
	Events   volume.Recorder

	mu sync.Mutex // guards sizes
	// sizes has, for each volume, the largest capacity that needs no more growing.
	sizes map[volume.Ref]int64
}

// Due reports whether a volume is larger than this node last knew it to be. At first the node knows
// the size in the claim's status. That value is kept: the claim's status also changes when another
// node finishes a resize that this node has yet to do.
func (e *Expander) Due(spec *volume.Spec) bool {
	if spec.Claim == nil || spec.ReadOnly || spec.Claim.Status.Capacity.Storage().IsZero() {
		return false
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.sizes == nil {
		e.sizes = map[volume.Ref]int64{}
	}
	size, known := e.sizes[spec.Ref.Volume()]
	if !known {
		size = spec.Claim.Status.Capacity.Storage().Value()
		e.sizes[spec.Ref.Volume()] = size
	}
	return spec.PV.Spec.Capacity.Storage().Value() > size
}

// Settle makes a volume that is due no longer so, until it grows further.
func (e *Expander) Settle(spec *volume.Spec) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.sizes[spec.Ref.Volume()] = spec.PV.Spec.Capacity.Storage().Value()
}

// Forget is for a volume that has been unstaged.
func (e *Expander) Forget(ref volume.Ref) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.sizes, ref.Volume())
}

// Expand grows a volume that is due, if its claim is ready for that. It returns nil
// where a retry cannot help, so that the pod runs with the size that it has.
func (e *Expander) Expand(ctx context.Context, spec *volume.Spec, grow Grow) error {
	size := *spec.PV.Spec.Capacity.Storage()
	claim, err := e.Cluster.Claims(spec.Claim.Namespace).Get(ctx, spec.Claim.Name)
	if err != nil {
		return fmt.Errorf("read the claim to expand: %w", err)
	}
	resizeStatus := claim.Status.AllocatedResourceStatuses[v1.ResourceStorage]
	switch {
	case claim.UID != spec.Claim.UID, claim.Status.Capacity.Storage().IsZero():
		// The claim has been replaced, or has lost its volume.
	case claim.Status.Capacity.Storage().Cmp(size) >= 0:
		// Another node has finished the resize. A volume that nodes share may still have
		// to be expanded on this one.
		if slices.Contains(spec.PV.Spec.AccessModes, v1.ReadWriteMany) && !metav1.HasAnnotation(claim.ObjectMeta, notRequired) {
			if outcome, err := grow(ctx, size); err != nil {
				if outcome != Refused {
					return err
				}
				e.event(spec, claim, v1.EventTypeWarning, "FileSystemResizeFailed", err.Error())
			}
		}
		e.Settle(spec)
	case resizeStatus == v1.PersistentVolumeClaimNodeResizePending, resizeStatus == v1.PersistentVolumeClaimNodeResizeInProgress,
		resizeStatus == "" && len(claim.Status.AllocatedResources) == 0: // An older resizer sets no resize status.
		return e.expandClaim(ctx, spec, claim, grow)
	}
	return nil
}

// expandClaim grows the volume, and reports its progress in the claim's status.
func (e *Expander) expandClaim(ctx context.Context, spec *volume.Spec, claim *v1.PersistentVolumeClaim, grow Grow) error {
	size := *spec.PV.Spec.Capacity.Storage()
	claim, err := e.patchClaimStatus(ctx, claim, func(c *v1.PersistentVolumeClaimStatus) {
		setResizeStatus(c, v1.PersistentVolumeClaimNodeResizeInProgress)
	})
	if err != nil {
		return err
	}
	if outcome, failure := grow(ctx, size); failure != nil {
		if outcome == Refused {
			e.Settle(spec)
		}
		return e.reportFailure(ctx, spec, claim, outcome, failure)
	}
	_, err = e.patchClaimStatus(ctx, claim, func(c *v1.PersistentVolumeClaimStatus) { setExpanded(c, size) })
	if err == nil {
		e.Settle(spec)
		e.event(spec, claim, v1.EventTypeNormal, "FileSystemResizeSuccessful", fmt.Sprintf("Volume %q was expanded to %s on node %s", spec.Ref.Name, &size, e.NodeName))
	}
	return err
}

// reportFailure reports a failed expansion in events and on the claim.
func (e *Expander) reportFailure(ctx context.Context, spec *volume.Spec, claim *v1.PersistentVolumeClaim, outcome Outcome, failure error) error {
	e.event(spec, claim, v1.EventTypeWarning, "FileSystemResizeFailed", failure.Error())
	if outcome == Unfinished {
		return failure
	}
	_, err := e.patchClaimStatus(ctx, claim, func(c *v1.PersistentVolumeClaimStatus) {
		if outcome == Infeasible {
			setResizeStatus(c, v1.PersistentVolumeClaimNodeResizeInfeasible)
		}
		setResizeError(c, failure.Error())
	})
	if outcome == Failed {
		return failure
	}
	return err
}

func (e *Expander) event(spec *volume.Spec, claim *v1.PersistentVolumeClaim, eventType, reason, message string) {
	e.Events.Event(spec.Pod, eventType, reason, message)
	e.Events.Event(&v1.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID},
		eventType, reason, message)
}
