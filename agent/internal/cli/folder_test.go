package cli

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

func TestAManifestThatIsGivenASecretIsClosedToOtherUsers(t *testing.T) {
	for holdsSecret, want := range map[bool]fs.FileMode{false: 0o644, true: 0o640} {
		name := filepath.Join(t.TempDir(), "app.yaml")
		if err := errors.Join(os.WriteFile(name, nil, 0o600), os.Chmod(name, 0o644), writeManifest(name, []byte("# new"), holdsSecret)); err != nil {
			t.Fatal(err)
		}
		info, err := os.Stat(name)
		if err != nil {
			t.Fatal(err)
		}
		if got := info.Mode().Perm(); got != want {
			t.Errorf("with holdsSecret %v the mode is %v, want %v", holdsSecret, got, want)
		}
	}
}

func TestRemovingOneObjectKeepsTheOthersOfItsFile(t *testing.T) {
	const first, second = "kind: Service\nmetadata: {name: db}\n", "kind: StatefulSet\nmetadata: {name: db}\n"
	const both = first + "---\n" + second
	crlf := strings.ReplaceAll(both, "\n", "\r\n")
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(crlf)
	if err != nil {
		t.Fatal(err)
	}
	for name, text := range map[string]string{"LF": both, "CRLF and a BOM": "\ufeff" + crlf, "UTF-16": utf16} {
		documents, err := splitDocuments("app.yaml", []byte(text))
		f := manifestFolder{original: map[string][]byte{}, documents: map[string][]yamlDocument{"app.yaml": documents}, edited: map[string]bool{}}
		f.remove(objectID{"Service", "default", "db"})
		if got := string(f.result()["app.yaml"]); got != second {
			t.Errorf("with %s, %q is left (%v)", name, got, err)
		}
	}
	if documents, err := splitDocuments("app.yaml", []byte(strings.ReplaceAll(both, "\n", "\r"))); err == nil {
		t.Errorf("with CR alone it is split into %d, want an error", len(documents))
	}
}
