package cm

import (
	"fmt"
	"maps"
	"testing"

	"deckhand/cm/internal/cpu"
	"deckhand/cm/internal/ledger"
)

func TestOnlyAlignmentsThatAPolicyGuaranteesAreCounted(t *testing.T) {
	const static = "cpuManagerPolicy: static, reservedSystemCPUs: '0', "
	for config, want := range map[string]string{
		static: "[{container uncore_cache}] [] []",
		static + "cpuManagerPolicyOptions: {full-pcpus-only: 'true'}":                 "[{container physical_cpu} {container uncore_cache}] [] [{container physical_cpu}]",
		static + "topologyManagerPolicy: single-numa-node":                            "[{container numa_node} {container uncore_cache}] [{container numa_node}] []",
		static + "topologyManagerPolicy: single-numa-node, topologyManagerScope: pod": "[{pod numa_node} {container uncore_cache}] [{pod numa_node}] []",
	} {
		n := newNode(t, config)
		pod := n.run("pinned", limited("cpu: 2, memory: 20Mi"))
		got := fmt.Sprint(n.Alignments(pod, nil), n.Alignments(pod, rejectionFor(ledger.ErrMisaligned)), n.Alignments(pod, rejectionFor(cpu.ErrPartialCore)))
		if got != want {
			t.Errorf("%s:\n got %s\nwant %s", config, got, want)
		}
		if got := n.CountByNode(n.Overview().Pods[0].Assignments[0].CPUs); !maps.Equal(got, map[int]int{0: 2, 1: 0}) {
			t.Errorf("%s: exclusive CPUs are %v", config, got)
		}
	}
}
