package cm

import (
	"slices"

	v1 "k8s.io/api/core/v1"

	"deckhand/cm/internal/ledger"
	"deckhand/cm/internal/topology"
)

// An Alignment is a boundary that the resources of a container, or of a whole pod, keep within.
type Alignment struct{ Scope, Boundary string }

// The scopes and boundaries, as the kubelet's metrics name them.
const (
	ScopeContainer = "container"
	ScopePod       = "pod"

	BoundaryCore  = "physical_cpu"
	BoundaryCache = "uncore_cache"
	BoundaryNode  = "numa_node"
)

// Alignments returns, for metrics, those that a new pod was given, or the one that it was rejected for.
// Cores and NUMA nodes count only under a policy that guarantees them.
func (m *Manager) Alignments(pod *v1.Pod, rejection *Rejection) (all []Alignment) {
	core, node := Alignment{ScopeContainer, BoundaryCore}, Alignment{ScopeContainer, BoundaryNode}
	if m.config.topology.PodScope {
		node.Scope = ScopePod
	}
	singleNode := m.config.topology.Policy == topology.SingleNUMANode
	switch {
	case rejection == nil:
	case rejection.Reason == reasonMisaligned && singleNode:
		return []Alignment{node}
	case rejection.Unpinned == v1.ResourceCPU && m.config.cpus.FullPCPUsOnly:
		return []Alignment{core}
	default:
		return nil
	}
	var assignments ledger.Assignments
	m.store.with(func(st *state) { assignments = st.ledger.Get(pod.UID) })
	for _, held := range assignments {
		if singleNode && len(held.Affinity) == 1 && (node.Scope == ScopeContainer || !slices.Contains(all, node)) {
			all = append(all, node)
		}
		if len(held.CPUs) > 0 && m.config.cpus.FullPCPUsOnly {
			all = append(all, core)
		}
		caches := map[int]bool{}
		for _, cpu := range m.config.machine.CPUs {
			if slices.Contains(held.CPUs, cpu.ID) {
				caches[cpu.Cache] = true
			}
		}
		if len(caches) == 1 {
			all = append(all, Alignment{ScopeContainer, BoundaryCache})
		}
	}
	return all
}

// CountByNode counts some CPUs for each NUMA node that has any CPU.
func (m *Manager) CountByNode(cpus []int) map[int]int {
	counts := map[int]int{}
	for _, cpu := range m.config.machine.CPUs {
		count := counts[cpu.Node]
		if slices.Contains(cpus, cpu.ID) {
			count++
		}
		counts[cpu.Node] = count
	}
	return counts
}
