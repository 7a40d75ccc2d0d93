package podstate

import (
	"math"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

func TestContainerHashIsTheKubelets(t *testing.T) {
	// As kubelet 1.34.3 stamped it. Only the image and the name count.
	c := &v1.Container{Name: "c", Image: "lab.test/busybox:1", Command: []string{"anything"}}
	if got := ContainerHash(c); got != "2bbc5b86" {
		t.Errorf("ContainerHash = %s, want 2bbc5b86", got)
	}
}

func TestHugeGracePeriodDoesNotOverflow(t *testing.T) {
	if got := Seconds(math.MaxInt64); got < 50*365*24*time.Hour {
		t.Errorf("Seconds(MaxInt64) = %s", got)
	}
}

func TestQOSClass(t *testing.T) {
	both := v1.ResourceList{v1.ResourceCPU: resource.MustParse("1"), v1.ResourceMemory: resource.MustParse("1Gi")}
	exact := v1.Container{Resources: v1.ResourceRequirements{Requests: both, Limits: both}}
	for _, tc := range []struct {
		name string
		spec v1.PodSpec
		want v1.PodQOSClass
	}{
		{"nothing asked", v1.PodSpec{Containers: []v1.Container{{}}}, v1.PodQOSBestEffort},
		{"all exact", v1.PodSpec{Containers: []v1.Container{exact}}, v1.PodQOSGuaranteed},
		{"init containers count", v1.PodSpec{InitContainers: []v1.Container{{}}, Containers: []v1.Container{exact}}, v1.PodQOSBurstable},
		{"the pod's own resources decide", v1.PodSpec{Resources: &exact.Resources, Containers: []v1.Container{{}}}, v1.PodQOSGuaranteed},
	} {
		if got := QOSClass(&v1.Pod{Spec: tc.spec}); got != tc.want {
			t.Errorf("%s: %s, want %s", tc.name, got, tc.want)
		}
	}
}
