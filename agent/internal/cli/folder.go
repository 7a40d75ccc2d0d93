package cli

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilyaml "k8s.io/apimachinery/pkg/util/yaml"
	"sigs.k8s.io/yaml"

	"deckhand/agent/internal/pod/manifest"
	"deckhand/agent/internal/pod/source"
	"deckhand/agent/internal/serve/admin"
	"deckhand/agent/internal/workloads"
	"deckhand/internal/atomicfile"
	"deckhand/internal/document"
	"deckhand/internal/terminal"
)

// An objectID identifies an object of a manifest. It is zero for a document that has none.
type objectID struct{ kind, namespace, name string }

func (id objectID) String() string { return strings.ToLower(id.kind) + "/" + id.name }

// A yamlDocument is one document of a manifest, as it was written.
type yamlDocument struct {
	id   objectID
	text []byte
}

// splitDocuments splits a manifest into its documents. Each item of a List becomes one.
func splitDocuments(name string, data []byte) (all []yamlDocument, err error) {
	data, err = document.Text(name, data)
	if err != nil {
		return nil, err
	}
	reader := utilyaml.NewYAMLReader(bufio.NewReader(bytes.NewReader(data)))
	for {
		text, err := reader.Read()
		if errors.Is(err, io.EOF) {
			return all, nil
		} else if err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
		// YAML knows more line ends than the reader does. Documents that it took for one would be replaced as one.
		if parsed, _ := document.Parse(name, text); len(parsed) > 1 {
			return nil, fmt.Errorf("%s: its documents cannot be told apart; end its lines with LF or CRLF", name)
		}
		documents, err := identify(bytes.TrimPrefix(text, []byte("---\n")), "")
		if err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
		all = append(all, documents...)
	}
}

func identify(text []byte, impliedKind string) (all []yamlDocument, err error) {
	var head struct {
		Kind     string
		Metadata struct{ Namespace, Name string }
		Items    []json.RawMessage
	}
	if err := yaml.Unmarshal(text, &head); err != nil {
		return nil, err
	}
	if head.Kind == "" && impliedKind != "" {
		head.Kind = impliedKind
		text = fmt.Appendf(nil, "apiVersion: v1\nkind: %s\n%s", impliedKind, text)
	}
	if head.Kind != "List" && head.Kind != "PodList" {
		document := yamlDocument{text: text}
		if head.Kind != "" {
			document.id = objectID{head.Kind, cmp.Or(head.Metadata.Namespace, metav1.NamespaceDefault), head.Metadata.Name}
		}
		return []yamlDocument{document}, nil
	}
	for _, item := range head.Items {
		text, err := yaml.JSONToYAML(item)
		if err != nil {
			return nil, err
		}
		documents, err := identify(text, strings.TrimSuffix(head.Kind, "List"))
		if err != nil {
			return nil, err
		}
		all = append(all, documents...)
	}
	return all, nil
}

func joinDocuments(documents []yamlDocument) []byte {
	var texts [][]byte
	for _, document := range documents {
		texts = append(texts, document.text)
	}
	return bytes.Join(texts, []byte("---\n"))
}

// A manifestFolder is an edit of the agent's manifests. The folder stays the one truth:
// a command changes files, and the agent reads them as it would after any other edit.
type manifestFolder struct {
	admin.Workloads
	lock *os.File
	// original has the text of each file, and documents the documents of those that could be split.
	original  map[string][]byte
	documents map[string][]yamlDocument
	edited    map[string]bool
}

// readManifests returns the files that the agent would read at a path.
func (s *session) readManifests(path string) (map[string][]byte, error) {
	if _, err := os.Stat(path); err != nil {
		return nil, err
	}
	preview, err := (&source.Static{Node: "node", Use: manifest.Standalone}).PreviewPath(s.Context(), path)
	if err != nil {
		return nil, err
	}
	files := map[string][]byte{}
	for _, name := range slices.AppendSeq(preview.Unknown, maps.Keys(preview.Digests)) {
		files[name], err = readManifest(name)
		if err != nil {
			return nil, err
		}
	}
	return files, nil
}

// openFolder reads the agent's manifests, and keeps other commands from editing them until close.
func (s *session) openFolder() (*manifestFolder, error) {
	all, err := s.workloads()
	if err != nil {
		return nil, err
	}
	if all.Folder == "" {
		return nil, errors.New("the agent has no folder of manifests; give it staticPodPath")
	}
	f := &manifestFolder{Workloads: all, documents: map[string][]yamlDocument{}, edited: map[string]bool{}}
	f.lock, err = os.OpenFile(all.Folder, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, fmt.Errorf("staticPodPath must be a folder that exists: %w", err)
	}
	err = unix.Flock(int(f.lock.Fd()), unix.LOCK_EX)
	if err == nil {
		f.original, err = s.readManifests(all.Folder)
	}
	if err != nil {
		f.close()
		return nil, err
	}
	for name, data := range f.original {
		if documents, err := splitDocuments(name, data); err == nil { // The agent reports a file that is not YAML.
			f.documents[name] = documents
		}
	}
	return f, nil
}

func (f *manifestFolder) close() { _ = f.lock.Close() }

// find returns the file and the index of the definition of an object that is in effect, or "".
func (f *manifestFolder) find(id objectID) (file string, index int) {
	for _, name := range source.InOrderOfPrecedence(maps.Keys(f.documents)) {
		if i := slices.IndexFunc(f.documents[name], func(d yamlDocument) bool { return d.id == id }); i >= 0 {
			return name, i
		}
	}
	return "", 0
}

// put replaces an object where it is defined, or else adds it to newFile. It says which it did.
func (f *manifestFolder) put(document yamlDocument, newFile string) (outcome string, err error) {
	file, i := f.find(document.id)
	if file != "" {
		if bytes.Equal(f.documents[file][i].text, document.text) {
			return "unchanged", nil
		}
		f.documents[file][i] = document
		f.edited[file] = true
		return "configured", nil
	}
	_, exists := f.original[newFile]
	if _, readable := f.documents[newFile]; exists && !readable {
		return "", fmt.Errorf("%s is not valid YAML; correct or remove it first", newFile)
	}
	f.documents[newFile] = append(f.documents[newFile], document)
	f.edited[newFile] = true
	return "created", nil
}

// remove removes every definition of an object, and reports whether there was any.
func (f *manifestFolder) remove(id objectID) (found bool) {
	for file, i := f.find(id); file != ""; file, i = f.find(id) {
		f.documents[file] = slices.Delete(f.documents[file], i, i+1)
		f.edited[file] = true
		found = true
	}
	return found
}

// result returns the text of each file after the edits. A file with no object left is not among them.
func (f *manifestFolder) result() map[string][]byte {
	files := maps.Clone(f.original)
	for name := range f.edited {
		files[name] = joinDocuments(f.documents[name])
		if !slices.ContainsFunc(f.documents[name], func(d yamlDocument) bool { return d.id.kind != "" }) {
			delete(files, name)
		}
	}
	return files
}

// A review is what a set of manifests holds, and what is wrong with it.
type review struct {
	source.Report
	problems, warnings []string
}

func (f *manifestFolder) review(files map[string][]byte) review {
	preview := (&source.Static{Node: f.Node, Use: manifest.Standalone}).PreviewFiles(files)
	found := workloads.Check(preview.Report, f.Claims)
	r := review{Report: preview.Report, problems: found.Problems, warnings: slices.Concat(found.Unmatched, found.Warnings)}
	for _, problem := range preview.Problems {
		r.problems = append(r.problems, problem.Message)
	}
	for _, warning := range preview.Warnings {
		r.warnings = append(r.warnings, warning.Message)
	}
	return r
}

// check reviews the folder as it is and as it would be. It prints the warnings that the
// edits would add, and fails if they would add a problem.
func (f *manifestFolder) check(s *session) (before, after review, err error) {
	before, after = f.review(f.original), f.review(f.result())
	for _, text := range after.warnings {
		if !slices.Contains(before.warnings, text) {
			s.PrintErrln(terminal.Sanitize("warning: " + text))
		}
	}
	added := slices.DeleteFunc(slices.Clone(after.problems), func(problem string) bool {
		inEditedFile := slices.ContainsFunc(after.Unknown, func(file string) bool { return f.edited[file] && strings.HasPrefix(problem, file+":") })
		return slices.Contains(before.problems, problem) && !inEditedFile
	})
	if len(added) > 0 {
		err = fmt.Errorf("nothing was changed, because the manifests would have these problems:\n%s", terminal.Sanitize(strings.Join(added, "\n")))
	}
	return before, after, err
}

// write writes the edited files, and returns once the agent has put them into effect.
func (f *manifestFolder) write(s *session) error {
	files := f.result()
	names := slices.Sorted(maps.Keys(f.edited))
	// A new pod must not start with the old version of a Secret or a ConfigMap.
	holdsData := func(name string) bool {
		return slices.ContainsFunc(f.documents[name], func(d yamlDocument) bool { return d.id.kind == "Secret" || d.id.kind == "ConfigMap" })
	}
	for _, data := range []bool{true, false} {
		batch := slices.DeleteFunc(slices.Clone(names), func(name string) bool { return holdsData(name) != data })
		for _, name := range batch {
			holdsSecret := slices.ContainsFunc(f.documents[name], func(d yamlDocument) bool { return d.id.kind == "Secret" })
			if err := writeManifest(name, files[name], holdsSecret); err != nil {
				return err
			}
		}
		err := s.await(agentReadTimeout, "the agent to read "+strings.Join(batch, ", "), func(all admin.Workloads) (bool, error) {
			return !slices.ContainsFunc(batch, func(name string) bool {
				digest, inEffect := all.Manifests[name]
				return inEffect != (files[name] != nil) || inEffect && digest != source.Digest(files[name])
			}), nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// writeManifest replaces a file, or the file that a link leads to. With no data it removes the file or the link.
// A file keeps its mode, but one that holds a Secret is no longer open to other users.
func writeManifest(name string, data []byte, holdsSecret bool) error {
	if data == nil {
		return os.Remove(name)
	}
	mode := fs.FileMode(0o600) // It may hold a Secret.
	if target, err := filepath.EvalSymlinks(name); err == nil {
		name = target
	}
	if info, err := os.Stat(name); err == nil {
		mode = info.Mode().Perm()
	}
	if holdsSecret {
		mode &^= 0o007
	}
	if err := os.MkdirAll(filepath.Dir(name), 0o755); err != nil {
		return err
	}
	return atomicfile.Write(name, data, mode)
}
