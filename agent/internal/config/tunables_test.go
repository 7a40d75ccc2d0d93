package config

import (
	"errors"
	"os"
	"testing"
)

func TestTunablesAreSetUnlessTheyAreToBeLeft(t *testing.T) {
	for _, tc := range []struct {
		tune, protect bool
		want          string
	}{{true, false, "10"}, {false, false, "0"}, {true, true, "0"}} {
		dir, c := t.TempDir(), &Config{TuneKernel: tc.tune}
		c.ProtectKernelDefaults = tc.protect
		if err := errors.Join(os.Mkdir(dir+"/kernel", 0o700), os.WriteFile(dir+"/kernel/panic", []byte("0"), 0o600), c.ApplyTunables(t.Context(), dir)); err != nil {
			t.Fatal(err)
		}
		if got, _ := os.ReadFile(dir + "/kernel/panic"); string(got) != tc.want {
			t.Errorf("%+v: got %s", tc, got)
		}
	}
}

func TestOnlyAUserNamespaceExcusesATunable(t *testing.T) {
	dir := t.TempDir()
	// Not even root can write this one.
	if err := errors.Join(os.Mkdir(dir+"/kernel", 0o700), os.Symlink("/proc/self/stat", dir+"/kernel/panic")); err != nil {
		t.Fatal(err)
	}
	for _, excused := range []bool{false, true} {
		c := &Config{TuneKernel: true, gates: map[string]bool{"KubeletInUserNamespace": excused}}
		if err := c.ApplyTunables(t.Context(), dir); (err == nil) != excused {
			t.Errorf("gate %v: got %v", excused, err)
		}
	}
}
