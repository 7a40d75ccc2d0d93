package config

import (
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

	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"
	strictjson "sigs.k8s.io/json"
	"sigs.k8s.io/yaml"
)

const (
	maxFileSize = 1 << 20
	fileKind    = "KubeletConfiguration"
)

// A document is a configuration file as a JSON tree, in which a field that is
// absent differs from one that is zero.
type document = map[string]any

// dropIns lists the .conf files under dir, in the order in which they apply.
func dropIns(dir string) ([]string, error) {
	var paths []string
	// The trailing separator makes the walk enter a dir that is itself a link.
	err := filepath.WalkDir(dir+string(filepath.Separator), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && filepath.Ext(path) == ".conf" {
			paths = append(paths, path)
		}
		return err
	})
	return paths, err
}

// readDocument reads one file and checks its kind and the types of its fields.
func readDocument(path string) (doc document, warnings []string, err error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, nil, fmt.Errorf("read the configuration: %w", err)
	}
	text, err := io.ReadAll(io.LimitReader(f, maxFileSize+1))
	if err := errors.Join(err, f.Close()); err != nil {
		return nil, nil, fmt.Errorf("read the configuration: %w", err)
	}
	if len(text) > maxFileSize {
		return nil, nil, fmt.Errorf("%s is larger than the limit of 1 MiB", path)
	}
	data, err := yaml.YAMLToJSON(text)
	if err != nil {
		return nil, nil, fmt.Errorf("%s: %w", path, err)
	}
	if _, err := yaml.YAMLToJSONStrict(text); err != nil {
		warnings = append(warnings, fmt.Sprintf("%s: %s; the last one counts", path, strings.Join(strings.Fields(err.Error()), " ")))
	}
	if err := strictjson.UnmarshalCaseSensitivePreserveInts(data, &doc); err != nil {
		return nil, nil, fmt.Errorf("%s: is not a %s: it must be a map of fields", path, fileKind)
	}
	for _, want := range [][2]string{{"kind", fileKind}, {"apiVersion", kubeletv1beta1.SchemeGroupVersion.String()}} {
		if got, _ := doc[want[0]].(string); got != want[1] {
			return nil, nil, fmt.Errorf("%s: %s: is %q; use %s", path, want[0], got, want[1])
		}
		delete(doc, want[0])
	}
	// Field by field, because the errors of durations and quantities name none.
	for _, field := range slices.Sorted(maps.Keys(doc)) {
		unknown, err := decode(document{field: doc[field]}, &kubeletv1beta1.KubeletConfiguration{})
		if err != nil {
			return nil, nil, fmt.Errorf("%s: %s: %w", path, field, err)
		}
		for _, err := range unknown {
			warnings = append(warnings, fmt.Sprintf("%s: %v is ignored", path, err))
		}
	}
	return doc, warnings, nil
}

func decode(doc document, into *kubeletv1beta1.KubeletConfiguration) (unknown []error, err error) {
	data, err := json.Marshal(doc)
	if err != nil {
		return nil, err
	}
	unknown, err = strictjson.UnmarshalStrict(data, into)
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		err = fmt.Errorf("found %s where %s belongs", mismatch.Value, mismatch.Type)
	}
	return unknown, err
}

// has reports whether doc gives the field at a dotted path.
func has(doc document, path string) bool {
	name, rest, nested := strings.Cut(path, ".")
	if !nested {
		return doc[name] != nil
	}
	inner, _ := doc[name].(document)
	return has(inner, rest)
}

// merge lays patch over base as RFC 7386 does: maps merge, null removes, and
// anything else replaces.
func merge(base, patch document) document {
	if base == nil {
		base = document{}
	}
	for key, value := range patch {
		switch value := value.(type) {
		case nil:
			delete(base, key)
		case document:
			inner, _ := base[key].(document)
			base[key] = merge(inner, value)
		default:
			base[key] = value
		}
	}
	return base
}
