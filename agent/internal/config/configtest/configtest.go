// Package configtest makes configurations for tests.
package configtest

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/spf13/pflag"

	"deckhand/agent/internal/config"
)

// New resolves a configuration file's fields, given in YAML, and flags. The node
// is named node1, and its folders are the test's own.
func New(t testing.TB, fields string, flags ...string) *config.Config {
	t.Helper()
	dir := t.TempDir()
	file := filepath.Join(dir, "config.yaml")
	if err := os.WriteFile(file, []byte("apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n"+fields), 0o600); err != nil {
		t.Fatal(err)
	}
	var given config.Flags
	set := pflag.NewFlagSet("deckhand", pflag.ContinueOnError)
	given.AddTo(set)
	base := []string{"--config=" + file, "--hostname-override=node1", "--root-dir=" + dir, "--cert-dir=" + filepath.Join(dir, "pki")}
	if err := set.Parse(append(base, flags...)); err != nil {
		t.Fatal(err)
	}
	resolved, _, err := given.Resolve()
	if err != nil {
		t.Fatal(err)
	}
	return resolved
}
