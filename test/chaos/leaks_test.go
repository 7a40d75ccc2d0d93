//go:build chaos

package chaos

import (
	"slices"
	"strings"
	"testing"
	"time"

	"deckhand/test/lab"
)

// evidence names the processes in leaked cgroups, and tells the story of each sandbox that keeps an address.
const evidence = `
for pid in $(find /sys/fs/cgroup -path '*/pod*/cgroup.procs' | xargs -r sort -u); do echo "left: $(cat /proc/$pid/comm)"; done
for file in $(find /var/lib/cni/networks -name '10.*'); do
	id=$(head -c 64 "$file")
	echo "$file: held by '$id'"
	[ -z "$id" ] || grep -h -B3 "$id" /var/log/containerd.*.log || true
done`

// awaitNoLeaks returns how much of each kind stays after the last pod was removed,
// and apart from that, how many containers containerd hides from every agent.
func awaitNoLeaks(t *testing.T, l *lab.Lab) (leaks map[string]int, hidden int) {
	for deadline := time.Now().Add(timeout); ; time.Sleep(time.Second) {
		leaks, last := map[string]int{}, time.Now().After(deadline)
		for kind, command := range map[string]string{
			"mounts":    "grep " + lab.RootDir + "/pods/ /proc/mounts",
			"cgroups":   "find /sys/fs/cgroup -type d -name 'pod*' -printf '%f\n' | sort -u",
			"sandboxes": "ctr --namespace=k8s.io containers list --quiet",
			"addresses": "find /var/lib/cni/networks -name '10.*'; ls /sys/class/net | grep ^veth",
			"networks":  "grep ^nsfs /proc/mounts",
			"shims":     "grep -lx 'containerd-shim\\|pod-holder' /proc/[0-9]*/comm",
			"folders":   "find " + lab.RootDir + "/pods /var/log/pods /var/log/containers -mindepth 1 -maxdepth 1",
		} {
			found := slices.Collect(strings.Lines(l.Do("sh", "-c", command+" || true")))
			if kind == "sandboxes" {
				all, failures := len(found), loadFailures(l)
				found = slices.DeleteFunc(found, func(id string) bool { return strings.Contains(failures, strings.TrimSpace(id)) })
				hidden = all - len(found)
			}
			if len(found) > 0 {
				leaks[kind] = len(found)
				if last {
					t.Logf("leaked %s:\n%s", kind, strings.Join(found, ""))
				}
			}
		}
		if last {
			t.Log(l.Do("sh", "-c", evidence))
		}
		if len(leaks) == 0 || last {
			return leaks, hidden
		}
	}
}

// loadFailures returns the log lines on what containerd's last start failed to load, which CRI then does not list.
func loadFailures(l *lab.Lab) string {
	log := l.Containerd.Log()
	lines := strings.Split(log[strings.LastIndex(log, "Start recovering state"):], "\n")
	return strings.Join(slices.DeleteFunc(lines, func(line string) bool {
		// "Failed to load container status" is about a container that CRI still lists.
		return !strings.Contains(line, `msg="Failed to load container"`) && !strings.Contains(line, `msg="Failed to load sandbox"`)
	}), "\n")
}
