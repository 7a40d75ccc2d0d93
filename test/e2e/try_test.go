//go:build root

package e2e

import (
	"os/exec"
	"strings"
	"testing"
)

// The script runs on a throw-away host, and fails if anything that it lists differs afterwards.
const tryScript = `
traces() {
	find /run /var/lib /var/log -path /run/whole-proc -prune -o -print
	find /sys/fs/cgroup -type d
	cat /proc/mounts /proc/sys/net/ipv4/ip_forward /proc/sys/vm/overcommit_memory /proc/sys/kernel/panic
	ls /sys/class/net
	grep -lsE 'deckhand|containerd|pause|web' /proc/[0-9]*/comm || true
}
before=$(traces)
packaging/try start >/dev/null
said=$(packaging/try start) # A second start changes nothing.
for url in $(grep -o "http://[^']*" <<<"$said"); do busybox wget -qO- "$url"; done
packaging/try stop
diff <(echo "$before") <(traces)
`

func TestMakeRunAndStop(t *testing.T) {
	command := exec.CommandContext(t.Context(), "test/lab/isolate", "bash", "-ec", tryScript)
	command.Dir = "../.."
	output, err := command.CombinedOutput()
	if err != nil {
		t.Fatalf("%v:\n%s", err, output)
	}
	for _, want := range []string{"Hello from Deckhand. You are visitor 1.", "[+]syncloop ok", "Stopped"} {
		if !strings.Contains(string(output), want) {
			t.Errorf("no %q in:\n%s", want, output)
		}
	}
}
