package cli

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"deckhand/agent/internal/pod/manifest"
	"deckhand/agent/internal/pod/source"
	"deckhand/agent/internal/serve/admin"
	"deckhand/agent/internal/workloads"
	"deckhand/internal/terminal"
)

// An input is one object that was given with -f, and the name of the file for it if it is new.
type input struct {
	yamlDocument
	file string
}

// readInputs reads and validates the objects in files, folders and standard input.
func (s *session) readInputs(paths []string) (all []input, err error) {
	seen := map[objectID]string{}
	for _, path := range paths {
		files, err := s.readInput(path)
		if err != nil {
			return nil, err
		}
		for _, name := range slices.Sorted(maps.Keys(files)) {
			if _, err := manifest.Parse(name, files[name], manifest.Standalone); err != nil {
				return nil, errors.New(terminal.Sanitize(err.Error()))
			}
			documents, err := splitDocuments(name, files[name])
			if err != nil {
				return nil, err
			}
			documents = slices.DeleteFunc(documents, func(d yamlDocument) bool { return d.id.kind == "" })
			for _, document := range documents {
				if earlier, twice := seen[document.id]; twice {
					return nil, fmt.Errorf("%s: %q is already defined in %s; rename or remove one", name, document.id, earlier)
				}
				seen[document.id] = name
				all = append(all, input{document, fileNameFor(path, name, documents[0].id)})
			}
		}
	}
	if len(all) == 0 {
		return nil, fmt.Errorf("there is no object in %s", strings.Join(paths, ", "))
	}
	return all, nil
}

func (s *session) readInput(path string) (map[string][]byte, error) {
	if path == "-" {
		data, err := manifest.Read("stdin", s.InOrStdin())
		return map[string][]byte{"stdin": data}, err
	}
	if info, err := os.Stat(path); err != nil || !info.IsDir() { // It may be a pipe.
		data, err := readManifest(path)
		return map[string][]byte{path: data}, err
	}
	files, err := s.readManifests(path)
	maps.DeleteFunc(files, func(name string, _ []byte) bool { return !source.HasManifestName(name) }) // As kubectl does.
	return files, err
}

// fileNameFor returns where in the agent's folder the new objects of an input file go.
func fileNameFor(given, file string, first objectID) string {
	if !source.HasManifestName(file) {
		return strings.Trim(filepath.Base(first.name), ".") + ".yaml"
	}
	if relative, err := filepath.Rel(given, file); err == nil && relative != "." {
		return relative
	}
	return filepath.Base(file)
}

func applyCommand() *cobra.Command {
	s := newSession(&cobra.Command{
		Use: "apply -f FILE|FOLDER|-", Short: "Check objects, and write them into the folder of manifests", Args: cobra.NoArgs,
		Long: "An object is replaced in the file that defines it, and a new one goes into a file named as its input.\n" +
			"Nothing is written if the folder would have a new problem, such as a missing Secret. No object is removed.",
		Example: "  deckhand apply -f web.yaml --wait\n  helm template shop ./chart | deckhand apply -f - --dry-run",
	})
	paths := s.Flags().StringArrayP("filename", "f", nil, "A manifest, a folder of them, or - for standard input.")
	_ = s.MarkFlagRequired("filename")
	dryRun := s.Flags().Bool("dry-run", false, "Say what would change, and change nothing.")
	wait := s.Flags().Bool("wait", false, "Wait until the workloads are ready and the Jobs complete, and fail if they are not.")
	timeout := s.timeoutFlag()
	s.RunE = func(*cobra.Command, []string) error {
		inputs, err := s.readInputs(*paths)
		if err != nil {
			return err
		}
		if err := s.apply(inputs, *dryRun); err != nil || *dryRun || !*wait {
			return err
		}
		deadline := time.Now().Add(*timeout)
		for _, in := range inputs {
			if slices.Contains([]string{"Pod", "Deployment", "StatefulSet", "DaemonSet", "Job"}, in.id.kind) {
				if err := s.awaitReady(in.id.namespace, in.id.String(), time.Until(deadline)); err != nil {
					return err
				}
			}
		}
		return nil
	}
	return s.Command
}

func (s *session) apply(inputs []input, dryRun bool) error {
	folder, err := s.openFolder()
	if err != nil {
		return err
	}
	defer folder.close()
	outcomes := make([]string, len(inputs))
	for i, in := range inputs {
		outcomes[i], err = folder.put(in.yamlDocument, filepath.Join(folder.Folder, in.file))
		if err != nil {
			return err
		}
	}
	before, after, err := folder.check(s)
	if err != nil {
		return err
	}
	if !dryRun {
		if err := folder.write(s); err != nil {
			return err
		}
	}
	replaced := workloads.Replaced(before.Report, after.Report)
	for i, in := range inputs {
		key := in.id.kind + " " + in.id.namespace + "/" + in.id.name
		if replaced[key] || in.id.kind == "Pod" && replaced[key+"-"+strings.ToLower(folder.Node)] {
			outcomes[i] += "; its pods are replaced"
		}
		if dryRun {
			outcomes[i] += " (dry run)"
		}
		s.say("%s %s", in.id, outcomes[i])
	}
	return nil
}

func deleteCommand() *cobra.Command {
	s := newSession(&cobra.Command{
		Use: "delete KIND/NAME... | KIND NAME... | -f FILE", Short: "Remove objects from the folder of manifests",
		Long:    "A claim's data is deleted only by naming the claim, as in delete pvc data, and only while nothing uses it.",
		Example: "  deckhand delete deployment web\n  deckhand delete -f web.yaml\n  deckhand delete pvc data",
	}).withNamespace(false)
	paths := s.Flags().StringArrayP("filename", "f", nil, "Remove the objects that are in this manifest or folder. Claims keep their data.")
	s.RunE = func(_ *cobra.Command, args []string) error {
		if (len(*paths) > 0) == (len(args) > 0) {
			return errors.New("name the objects, or give -f; not both")
		}
		var ids []objectID
		if len(*paths) > 0 {
			inputs, err := s.readInputs(*paths)
			if err != nil {
				return err
			}
			for _, in := range inputs {
				ids = append(ids, in.id)
			}
		}
		for _, ref := range refsOf(args) {
			word, name, hasKind := strings.Cut(ref, "/")
			if !hasKind {
				return fmt.Errorf("give the kind too, as in deployment/%s", ref)
			}
			kind, err := workloads.KindNamed(word)
			if err != nil {
				kind = word // It may be one that does nothing here, such as an Ingress.
			}
			ids = append(ids, objectID{kind, s.namespace, name})
		}
		return s.delete(ids, len(args) > 0)
	}
	return s.Command
}

// refsOf turns the arguments KIND NAME... into KIND/NAME...
func refsOf(args []string) []string {
	if len(args) < 2 || strings.Contains(args[0], "/") {
		return args
	}
	var refs []string
	for _, name := range args[1:] {
		refs = append(refs, args[0]+"/"+name)
	}
	return refs
}

func (s *session) delete(ids []objectID, withData bool) error {
	folder, err := s.openFolder()
	if err != nil {
		return err
	}
	defer folder.close()
	for i, id := range ids {
		id = folder.asDefined(id)
		ids[i] = id
		claim := slices.IndexFunc(folder.Claims, func(c workloads.Claim) bool { return id == objectID{"PersistentVolumeClaim", c.Namespace, c.Name} })
		if claim >= 0 && withData && len(folder.Claims[claim].UsedBy) > 0 {
			return fmt.Errorf("%s is in use by %s; delete that first", id, strings.Join(folder.Claims[claim].UsedBy, ", "))
		}
		if !folder.remove(id) && claim < 0 {
			return fmt.Errorf("no manifest in %s defines %q in namespace %q", folder.Folder, id, id.namespace)
		}
	}
	if _, _, err := folder.check(s); err != nil {
		return err
	}
	if err := folder.write(s); err != nil {
		return err
	}
	for _, id := range ids {
		isClaim := id.kind == "PersistentVolumeClaim"
		if isClaim && !withData {
			s.say("%s deleted; its data is kept until deckhand delete -n %s pvc %s", id, id.namespace, id.name)
			continue
		}
		if isClaim {
			_, err = call[struct{}](s, http.MethodDelete, "/admin/claim", url.Values{"namespace": {id.namespace}, "name": {id.name}}, nil)
		} else {
			err = s.await(defaultTimeout, "the pods of "+id.String()+" to stop", func(all admin.Workloads) (bool, error) {
				_, gone := all.Find(id.namespace, id.String())
				return gone != nil, nil
			})
		}
		if err != nil {
			return err
		}
		s.say("%s deleted", id)
	}
	return nil
}

// asDefined returns an object's identity as its manifest has it: with the kind's capitals, and a Pod's name without the node's.
func (f *manifestFolder) asDefined(id objectID) objectID {
	for _, name := range []string{id.name, strings.TrimSuffix(id.name, "-"+strings.ToLower(f.Node))} {
		for _, documents := range f.documents {
			for _, d := range documents {
				if strings.EqualFold(d.id.kind, id.kind) && d.id.namespace == id.namespace && d.id.name == name && (name == id.name || id.kind == "Pod") {
					return d.id
				}
			}
		}
	}
	return id
}
