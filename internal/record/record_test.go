package record

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
)

func TestRoundTripKnowsItsBoot(t *testing.T) {
	f := File[[]string]{Path: filepath.Join(t.TempDir(), "new", "r.json"), Version: 1, BootID: "one"}
	if _, _, err := f.Load(); !errors.Is(err, os.ErrNotExist) {
		t.Fatalf("a missing record gave %v", err)
	}
	if err := f.Save([]string{"x"}); err != nil {
		t.Fatal(err)
	}
	for boot, want := range map[string]bool{"one": true, "two": false} {
		f.BootID = boot
		if got, sameBoot, err := f.Load(); err != nil || sameBoot != want || len(got) != 1 || got[0] != "x" {
			t.Errorf("in boot %s, Load() = %v, %t, %v", boot, got, sameBoot, err)
		}
	}
	if err := errors.Join(f.Remove(), f.Remove()); err != nil {
		t.Error(err)
	}
	if left, _ := os.ReadDir(filepath.Dir(f.Path)); len(left) != 0 {
		t.Errorf("left behind: %v", left)
	}
}

func TestUnreadableRecordsAreNeverLost(t *testing.T) {
	for text, want := range map[string]error{
		"":                             ErrDamaged,
		`{"version": 1, "data": ["x"`:  ErrDamaged,
		`{"version": 1, "data": 7}`:    ErrDamaged,
		`{"data": []}`:                 ErrDamaged,
		`{"version": 2, "data": true}`: ErrNewer,
	} {
		f := File[[]string]{Path: filepath.Join(t.TempDir(), "r.json"), Version: 1}
		if err := os.WriteFile(f.Path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		_, _, err := f.Load()
		if !errors.Is(err, want) {
			t.Errorf("Load(%q) = %v, want %v", text, err, want)
		}
		kept := f.Path
		if errors.Is(want, ErrDamaged) {
			kept += ".damaged"
		}
		if data, err := os.ReadFile(kept); err != nil || string(data) != text {
			t.Errorf("after Load(%q), %s holds %q, %v", text, kept, data, err)
		}
	}
}
