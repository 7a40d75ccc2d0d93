package config

import (
	"fmt"
	"io/fs"
	"strings"
)

// checkTunables names the sysctls that differ from what Kubernetes expects of a node.
func checkTunables(sysctls fs.FS) error {
	var wrong []string
	for _, want := range []string{
		"vm.overcommit_memory=1", "vm.panic_on_oom=0", "kernel.panic=10", "kernel.panic_on_oops=1",
		"kernel.keys.root_maxkeys=1000000", "kernel.keys.root_maxbytes=25000000",
	} {
		name, value, _ := strings.Cut(want, "=")
		// One that this kernel lacks cannot be set either.
		if got, err := fs.ReadFile(sysctls, strings.ReplaceAll(name, ".", "/")); err == nil && strings.TrimSpace(string(got)) != value {
			wrong = append(wrong, want)
		}
	}
	if len(wrong) > 0 {
		return fmt.Errorf("the kernel's tunables differ; run sysctl -w %s", strings.Join(wrong, " "))
	}
	return nil
}
