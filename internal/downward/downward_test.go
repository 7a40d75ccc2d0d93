package downward

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestField(t *testing.T) {
	pod := &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: "p", Labels: map[string]string{"b": "2", "a": "1"}, Annotations: map[string]string{"x/y": "say \"hi\"\n"}},
		Status:     v1.PodStatus{PodIPs: []v1.PodIP{{IP: "10.0.0.1"}, {IP: "fd00::1"}}},
	}
	for path, want := range map[string]string{
		"metadata.name":               "p",
		"metadata.labels":             "a=\"1\"\nb=\"2\"",
		"metadata.labels['none']":     "",
		"metadata.annotations":        `x/y="say \"hi\"\n"`,
		"metadata.annotations['x/y']": "say \"hi\"\n",
		"status.podIPs":               "10.0.0.1,fd00::1",
	} {
		if got, err := Field(pod, path); got != want || err != nil {
			t.Errorf("Field(%s) = %q, %v; want %q", path, got, err, want)
		}
	}
	for _, path := range []string{"spec.hostname", "metadata.labels['a", ""} {
		if _, err := Field(pod, path); err == nil {
			t.Errorf("Field(%q) was accepted", path)
		}
	}
}

func TestResource(t *testing.T) {
	amount := resource.MustParse
	pod := &v1.Pod{Spec: v1.PodSpec{
		Resources: &v1.ResourceRequirements{Limits: v1.ResourceList{"memory": amount("1Gi")}},
		Containers: []v1.Container{{Name: "bare"}, {Name: "sized", Resources: v1.ResourceRequirements{
			Limits: v1.ResourceList{"cpu": amount("1250m"), "memory": amount("50M")}}}},
	}}
	node := v1.ResourceList{"cpu": amount("4"), "memory": amount("8Gi"), "hugepages-2Mi": amount("1Gi")}
	for _, tc := range []struct{ name, container, resource, divisor, want string }{
		{"cores round up", "sized", "limits.cpu", "0", "2"},
		{"millicores", "sized", "limits.cpu", "1m", "1250"},
		{"mebibytes round up", "sized", "limits.memory", "1Mi", "48"},
		{"no limit is the node's", "", "limits.cpu", "1", "4"},
		{"the pod's limit comes first", "", "limits.memory", "1Gi", "1"},
		{"no request is zero", "", "requests.cpu", "1", "0"},
		{"no huge pages are zero", "", "limits.hugepages-2Mi", "1", "0"},
		{"an unknown resource is refused", "", "limits.gpu", "1", ""},
		{"an unknown container is refused", "other", "limits.cpu", "1", ""},
	} {
		got, err := Resource(pod, "bare", &v1.ResourceFieldSelector{ContainerName: tc.container, Resource: tc.resource, Divisor: amount(tc.divisor)}, node)
		if got != tc.want || (err != nil) != (tc.want == "") {
			t.Errorf("%s: got %q, %v; want %q", tc.name, got, err, tc.want)
		}
	}
}
