package emptydir

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

func podOf(lists ...v1.ResourceList) *v1.Pod {
	pod := &v1.Pod{}
	for _, list := range lists {
		pod.Spec.Containers = append(pod.Spec.Containers, v1.Container{Resources: v1.ResourceRequirements{Limits: list, Requests: list}})
	}
	return pod
}

func TestMemorySize(t *testing.T) {
	memory := func(text string) v1.ResourceList { return v1.ResourceList{"memory": resource.MustParse(text)} }
	for _, tc := range []struct {
		name  string
		pod   *v1.Pod
		limit string
		want  int64
	}{
		{"the volume's limit", podOf(memory("50")), "20", 20},
		{"the sum of the containers'", podOf(memory("50"), memory("10")), "500", 60},
		{"one unlimited container leaves the node's", podOf(memory("50"), nil), "0", 1000},
	} {
		if got := memorySize(tc.pod, new(resource.MustParse(tc.limit)), memory("1000")); got != tc.want {
			t.Errorf("%s: got %d, want %d", tc.name, got, tc.want)
		}
	}
}

func TestPageSize(t *testing.T) {
	small, large := v1.ResourceList{"hugepages-2Mi": resource.MustParse("2Mi")}, v1.ResourceList{"hugepages-1Gi": resource.MustParse("1Gi")}
	for _, tc := range []struct {
		pod    *v1.Pod
		medium v1.StorageMedium
		want   int64
	}{
		{podOf(small), "HugePages", 2 << 20}, {podOf(small, large), "HugePages-1Gi", 1 << 30},
		{podOf(small, large), "HugePages", 0}, {podOf(small), "HugePages-1Gi", 0}, {podOf(), "HugePages", 0},
	} {
		if got, err := pageSize(tc.pod, tc.medium); got != tc.want || (err != nil) != (tc.want == 0) {
			t.Errorf("%s for %v: got %d, %v; want %d", tc.medium, tc.pod.Spec.Containers, got, err, tc.want)
		}
	}
}
