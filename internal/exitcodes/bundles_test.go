package exitcodes

import (
	"cmp"
	"errors"
	"os"
	"path/filepath"
	"testing"
)

func TestABundlesExitIsRestoredOnlyForAStartedContainer(t *testing.T) {
	const (
		exit    = `{"Timestamp":"1970-01-01T00:00:00.000000009Z","Pid":7,"Status":3}`
		running = `{"Version":"v1","Pid":7,"CreatedAt":1,"StartedAt":2}`
	)
	for name, tc := range map[string]struct {
		exit, saved, want string
		fails             bool
	}{
		"it was running": {exit: exit, saved: running,
			want: `{"Version":"v1","Pid":0,"CreatedAt":1,"StartedAt":2,"FinishedAt":9,"ExitCode":3,"Reason":"","Message":"","Resources":null}`},
		"it never started":       {exit: exit, saved: `{"Version":"v1","CreatedAt":1}`},
		"containerd has an exit": {exit: exit, saved: `{"Version":"v1","StartedAt":2,"FinishedAt":5,"ExitCode":128}`},
		"it still runs":          {saved: running},
		"an empty exit":          {exit: `{}`, saved: running, fails: true},
		"a damaged exit":         {exit: `{"Time`, saved: running, fails: true},
	} {
		root, state := t.TempDir(), t.TempDir()
		path, bundle := filepath.Join(criFolder(root), "c", "status"), state+"/io.containerd.runtime.v2.task/k8s.io/c"
		err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.MkdirAll(bundle, 0o700), os.WriteFile(path, []byte(tc.saved), 0o600))
		if tc.exit != "" {
			err = errors.Join(err, os.WriteFile(bundle+"/exit.json", []byte(tc.exit), 0o600))
		}
		if err != nil {
			t.Fatal(err)
		}
		if err := RestoreFromBundles(root, state); (err != nil) != tc.fails {
			t.Errorf("%s: got error %v", name, err)
		}
		want := cmp.Or(tc.want, tc.saved)
		if got, _ := os.ReadFile(path); string(got) != want {
			t.Errorf("%s:\n got %s\nwant %s", name, got, want)
		}
	}
}
