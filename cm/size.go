package cm

import (
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"

	"deckhand/cm/internal/qos"
)

// A size is the part of a container's resources that can be resized: its
// requests and limits for CPU and memory. It is never modified.
type size struct {
	Requests v1.ResourceList `json:"requests,omitempty"`
	Limits   v1.ResourceList `json:"limits,omitempty"`
}

func resizable(name v1.ResourceName) bool { return name == v1.ResourceCPU || name == v1.ResourceMemory }

// overlay returns base with the CPU and memory of top.
func overlay(base, top v1.ResourceList) v1.ResourceList {
	out := v1.ResourceList{}
	for name, amount := range base {
		if !resizable(name) {
			out[name] = amount
		}
	}
	for name, amount := range top {
		if resizable(name) {
			out[name] = amount
		}
	}
	if len(out) == 0 {
		return nil
	}
	return out
}

func sizeOf(r v1.ResourceRequirements) size {
	return size{overlay(nil, r.Requests), overlay(nil, r.Limits)}
}

// fixedOf returns the resources that are no part of a size.
func fixedOf(r v1.ResourceRequirements) v1.ResourceRequirements { return size{}.applyTo(r) }

func sizesOf(pod *v1.Pod) map[string]size {
	sizes := map[string]size{}
	for c := range qos.Containers(pod) {
		sizes[c.Name] = sizeOf(c.Resources)
	}
	return sizes
}

// differs reports whether the request or the limit of one resource differs.
func (s size) differs(other size, name v1.ResourceName) bool {
	return !s.Requests[name].Equal(other.Requests[name]) || !s.Limits[name].Equal(other.Limits[name])
}

func (s size) equal(other size) bool {
	return !s.differs(other, v1.ResourceCPU) && !s.differs(other, v1.ResourceMemory)
}

func (s size) applyTo(r v1.ResourceRequirements) v1.ResourceRequirements {
	r.Requests, r.Limits = overlay(r.Requests, s.Requests), overlay(r.Limits, s.Limits)
	return r
}

// towards returns s with those figures of goal that are smaller.
func (s size) towards(goal size) size {
	out := size{maps.Clone(s.Requests), v1.ResourceList{}}
	for name, amount := range goal.Requests {
		if amount.Cmp(s.Requests[name]) < 0 {
			out.Requests[name] = amount
		}
	}
	maps.Copy(out.Limits, s.Limits)
	for name, amount := range goal.Limits {
		if old := s.Limits[name]; old.IsZero() || amount.Cmp(old) < 0 { // No limit is the largest.
			out.Limits[name] = amount
		}
	}
	return out
}

// withSizes returns the pod with the given sizes; the pod itself if it has them.
func withSizes(pod *v1.Pod, sizes map[string]size) *v1.Pod {
	same := true
	for c := range qos.Containers(pod) {
		if s, ok := sizes[c.Name]; ok && !s.equal(size{c.Resources.Requests, c.Resources.Limits}) {
			same = false
		}
	}
	if same {
		return pod
	}
	sized := *pod
	sized.Spec.InitContainers, sized.Spec.Containers = slices.Clone(pod.Spec.InitContainers), slices.Clone(pod.Spec.Containers)
	for c := range qos.Containers(&sized) {
		if s, ok := sizes[c.Name]; ok {
			c.Resources = s.applyTo(c.Resources)
		}
	}
	return &sized
}

// containerOf returns a pod's init or app container by name, or nil.
func containerOf(pod *v1.Pod, name string) *v1.Container {
	for c := range qos.Containers(pod) {
		if c.Name == name {
			return c
		}
	}
	return nil
}
