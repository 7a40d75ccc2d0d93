package record_test

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"deckhand/internal/record"
)

func FuzzLoadingLosesNoByte(f *testing.F) {
	for _, seed := range []string{"", "null", `{"version":1,"data":{"a":1}}`, `{"version":2}`, `{"version":1,"data":[`} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		file := record.File[map[string]int]{Path: filepath.Join(t.TempDir(), "r.json"), Version: 1}
		if err := os.WriteFile(file.Path, text, 0o600); err != nil {
			t.Fatal(err)
		}
		kept := file.Path
		if _, _, err := file.Load(); errors.Is(err, record.ErrDamaged) {
			kept += ".damaged"
		} else if err != nil && !errors.Is(err, record.ErrNewer) {
			t.Fatal(err)
		}
		if got, err := os.ReadFile(kept); err != nil || !bytes.Equal(got, text) {
			t.Errorf("%s holds %q: %v", kept, got, err)
		}
	})
}
