package packaging_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

func TestOnlyFlagsThatThisTransactionPutAsideAreRestored(t *testing.T) {
	const stock = "KUBELET_EXTRA_ARGS="
	for _, tc := range []struct{ name, before, transaction, want string }{
		{"edited flags are put aside", "echo edited >kubelet", "mv kubelet kubelet.rpmsave", "edited"},
		{"they replace an older copy", "echo edited >kubelet; echo stale >kubelet.rpmsave", "mv kubelet kubelet.rpmsave; echo " + stock + " >kubelet", "edited"},
		{"an install finds an older copy", "echo stale >kubelet.rpmsave", "echo " + stock + " >kubelet", stock},
		{"an upgrade finds an older copy", "echo stale >kubelet.rpmsave; echo " + stock + " >kubelet", "true", stock},
	} {
		t.Run(tc.name, func(t *testing.T) {
			dir := t.TempDir()
			hook := func(name string) string {
				text, err := os.ReadFile(filepath.Join("hooks", name))
				if err != nil {
					t.Fatal(err)
				}
				return strings.NewReplacer("/etc/sysconfig/", "./", "/run/", "./").Replace(string(text))
			}
			for _, script := range []string{tc.before, hook("replacing-kubelet"), tc.transaction, hook("replaced-kubelet")} {
				command := exec.CommandContext(t.Context(), "sh", "-c", script)
				command.Dir = dir
				if output, err := command.CombinedOutput(); err != nil {
					t.Fatalf("%s: %v\n%s", script, err, output)
				}
			}
			if got, err := os.ReadFile(filepath.Join(dir, "kubelet")); err != nil || string(got) != tc.want+"\n" {
				t.Errorf("the flags are %q, %v; want %q", got, err, tc.want)
			}
		})
	}
}
