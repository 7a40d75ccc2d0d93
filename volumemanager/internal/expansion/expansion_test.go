package expansion

import (
	"context"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"deckhand/volumemanager/internal/volume"
)

// oneClaim is an API server that has one claim, and takes no writes.
type oneClaim struct {
	volume.Resource[v1.PersistentVolumeClaim]
	claim *v1.PersistentVolumeClaim
}

func (o oneClaim) Get(context.Context, string) (*v1.PersistentVolumeClaim, error) {
	return o.claim, nil
}

func TestOnlyTheClaimThatWasMountedIsExpanded(t *testing.T) {
	storage := func(size string) v1.ResourceList {
		return v1.ResourceList{v1.ResourceStorage: resource.MustParse(size)}
	}
	mounted := &v1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{UID: "first"}, Status: v1.PersistentVolumeClaimStatus{Capacity: storage("1Gi")}}
	spec := &volume.Spec{Claim: mounted, PV: &v1.PersistentVolume{Spec: v1.PersistentVolumeSpec{Capacity: storage("2Gi")}}}
	for name, claim := range map[string]*v1.PersistentVolumeClaim{
		"lost":     {ObjectMeta: mounted.ObjectMeta, Status: v1.PersistentVolumeClaimStatus{Phase: v1.ClaimLost}},
		"replaced": {ObjectMeta: metav1.ObjectMeta{UID: "second"}, Status: mounted.Status},
	} {
		e := &Expander{Cluster: &volume.Cluster{Claims: func(string) volume.Resource[v1.PersistentVolumeClaim] { return oneClaim{claim: claim} }}}
		err := e.Expand(t.Context(), spec, func(context.Context, resource.Quantity) (Outcome, error) {
			t.Fatalf("the volume of a %s claim is grown", name)
			return Failed, nil
		})
		if err != nil {
			t.Errorf("a %s claim gives %v", name, err)
		}
	}
}
