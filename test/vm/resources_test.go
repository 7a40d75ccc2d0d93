//go:build vm

// Package vm holds the tests that run inside the guest: systemd, cgroup v2, swap,
// huge pages, and two NUMA nodes of two cores with two threads each. CPUs 0-3
// are on node 0, and 0-1 are reserved. See the script run.
package vm

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

type facts map[string]string

// expectPods checks from inside each container what it was given.
func expectPods(t *testing.T, g *guest) {
	g.expect(t, "device", facts{
		"cpus": "4-5", "mems": "1", "device": "far 1:5", "oom": "-997", "cpu.max": "max 100000", "memory.max": "67108864",
		"hugetlb.2MB.max": "4194304", "memory.swap.max": "0"})
	g.expect(t, "pinned", facts{"cpus": "2-3", "mems": "0", "device": "", "hugetlb.2MB.max": "0"})
	// A static pod is critical, so it may not swap although it is Burstable.
	g.expect(t, "shared", facts{"cpus": "0-1,6-7", "mems": "0-1", "cpu.max": "50000 100000", "memory.max": "67108864", "memory.swap.max": "0"})
	for dir, files := range map[string]facts{
		g.podCgroup(t, "device"):                                 {"cpu.max": "max 100000", "memory.max": "67108864", "hugetlb.2MB.max": "4194304", "pids.max": "100"},
		g.podCgroup(t, "shared"):                                 {"cpu.max": "50000 100000", "cpu.weight": "10"},
		"/sys/fs/cgroup/kubepods.slice":                          {"cpu.weight": "235", "hugetlb.2MB.max": "33554432"},
		"/sys/fs/cgroup/kubepods.slice/kubepods-burstable.slice": {"cpu.weight": "10"},
	} {
		for file, want := range files {
			if got, err := os.ReadFile(filepath.Join(dir, file)); strings.TrimSpace(string(got)) != want {
				t.Errorf("%s/%s is %q (%v), want %s", dir, file, got, err, want)
			}
		}
	}
}

func TestFirstBoot(t *testing.T) {
	g := newGuest(t)
	g.startAgent(t)
	servePlugin(t)
	g.add(t, "shared", "requests: {cpu: 250m, memory: 32Mi}, limits: {cpu: 500m, memory: 64Mi}")
	// runc does not tell systemd of memory.oom.group, so it is checked only before the reload.
	g.expect(t, "shared", facts{"cpus": "0-7", "memory.oom.group": "1"})
	g.add(t, "device", "limits: {cpu: 2, memory: 64Mi, hugepages-2Mi: 4Mi, "+resourceName+": 1}")
	g.running(t, "device")
	g.add(t, "pinned", "limits: {cpu: 2, memory: 64Mi}")
	g.running(t, "pinned")
	t.Run("as started", func(t *testing.T) { expectPods(t, g) })

	before := g.containers(t)
	command(t, "systemctl", "kill", "--signal=KILL", "deckhand")
	command(t, "systemctl", "daemon-reload") // It resets whatever systemd was not told.
	g.startAgent(t)
	t.Run("rejections", func(t *testing.T) {
		for name, tc := range map[string]struct{ resources, reason string }{
			"odd":  {"limits: {cpu: 1, memory: 64Mi}", "SMTAlignmentError"},
			"wide": {"limits: {cpu: 500m, memory: 1200Mi}", "TopologyAffinityError"},
		} {
			g.add(t, name, tc.resources)
			until(t, name+" to be rejected", func() bool { return g.pod(t, name).Status.Reason != "" })
			if got := g.pod(t, name).Status; got.Reason != tc.reason {
				t.Errorf("%s: %s: %s; want %s", name, got.Reason, got.Message, tc.reason)
			}
			g.remove(t, name)
		}
	})
	t.Run("after the agent was killed", func(t *testing.T) {
		expectPods(t, g)
		for name, id := range g.containers(t) {
			if before[name] != id {
				t.Errorf("%s was restarted", name)
			}
		}
	})
}

func TestAfterReboot(t *testing.T) {
	g := newGuest(t)
	g.startAgent(t)
	g.running(t, "shared")
	g.running(t, "pinned")
	if status := g.pod(t, "device").Status; g.containers(t)["device"] != "" || status.Phase == "Failed" {
		t.Errorf("without its plugin the pod must wait, but it is %s: %s", status.Phase, status.Message)
	}
	plugin := servePlugin(t)
	g.running(t, "device")
	if calls := plugin.allocations.Load(); calls != 1 {
		t.Errorf("%d Allocate calls, want 1", calls)
	}
	t.Run("the same as before", func(t *testing.T) { expectPods(t, g) })

	dir := g.podCgroup(t, "device")
	g.remove(t, "device")
	until(t, "the pod's slice to go", func() bool {
		_, err := os.Stat(dir)
		return err != nil && command(t, "systemctl", "list-units", "--no-legend", filepath.Base(dir)) == ""
	})
	until(t, "the shared pool to grow", func() bool { return g.expect(t, "shared", nil)["cpus"] == "0-1,4-7" })
}
