// Package manifest reads manifests as people save them, and gives their objects
// the defaults and the validation that the API server would.
package manifest

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	yamlv3 "go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	strictjson "sigs.k8s.io/json"
	"sigs.k8s.io/yaml"
)

// MaxSize is the most that one manifest may hold, in bytes.
const MaxSize = 4 << 20

// A Manifest is the objects of one file.
type Manifest struct {
	Pods       []*v1.Pod
	ConfigMaps []*v1.ConfigMap
	Secrets    []*v1.Secret
	// Warnings name what was passed over, such as a misspelled field.
	Warnings []string
}

// A Use is what a manifest is for, which decides what it may hold and refer to.
type Use int

// The uses.
const (
	InCluster  Use = iota // static pods that refer to nothing
	Standalone            // static pods, with the ConfigMaps and Secrets that they name
	ForAPI                // pods that an API server would hold
)

// Read reads at most [MaxSize] bytes, and refuses more.
func Read(name string, r io.Reader) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(r, MaxSize+1))
	if len(data) > MaxSize {
		return nil, fmt.Errorf("%s: larger than %d MiB; split it", name, MaxSize>>20)
	}
	return data, err
}

// Parse reads YAML or JSON documents: Pods, lists of them and, for a node with
// no cluster, ConfigMaps and Secrets. One bad object fails the whole manifest.
// Errors begin with NAME:LINE, and never quote a Secret's data.
func Parse(name string, data []byte, use Use) (*Manifest, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	if len(bytes.TrimSpace(text)) == 0 {
		return nil, fmt.Errorf("%s: it is empty; remove it, or leave a comment in it, to stop its pods", name)
	}
	p := parser{name: name, use: use}
	for documents := yamlv3.NewDecoder(bytes.NewReader(withYAMLEscapes(text))); ; {
		var document yamlv3.Node
		if err := documents.Decode(&document); errors.Is(err, io.EOF) {
			return &p.Manifest, nil
		} else if err != nil {
			return nil, syntaxError(name, err)
		}
		if err := p.document(document.Content[0]); err != nil {
			return nil, err
		}
	}
}

func syntaxError(name string, err error) error {
	message := strings.TrimPrefix(err.Error(), "yaml: ")
	if strings.HasPrefix(message, "unknown anchor") { // The rest may be a password that begins with *.
		message = "a value begins with * but names no anchor; put it in quotes"
	}
	if located, has := strings.CutPrefix(message, "line "); has {
		return fmt.Errorf("%s:%s; correct the YAML there or just above", name, located)
	}
	return fmt.Errorf("%s:1: %s; correct the YAML", name, message)
}

type parser struct {
	Manifest
	name  string
	use   Use
	nodes int // so far, with aliases expanded
	bytes int
}

func (p *parser) at(node *yamlv3.Node, format string, args ...any) error {
	return fmt.Errorf("%s:%d: %s", p.name, node.Line, fmt.Sprintf(format, args...))
}

func (p *parser) document(root *yamlv3.Node) error {
	if root.Tag == "!!null" {
		return nil
	}
	if err := p.measure(root, 0); err != nil {
		return err
	}
	// Values follow YAML 1.1, as kubectl reads them: yes is true and 0644 is octal.
	text, err := yamlv3.Marshal(root)
	if err == nil {
		text, err = yaml.YAMLToJSON(text)
	}
	if err != nil {
		return p.at(root, "it cannot be read as a Kubernetes object: keys must be text, and merged values mappings")
	}
	return p.object(root, text, "")
}

func (p *parser) object(node *yamlv3.Node, text []byte, impliedKind string) error {
	var head struct {
		metav1.TypeMeta `json:",inline"`
		Items           []json.RawMessage `json:"items"`
	}
	if json.Unmarshal(text, &head) != nil {
		return p.at(node, "expected an object with apiVersion and kind")
	}
	if head.Kind == "" && impliedKind != "" {
		head.APIVersion, head.Kind = "v1", impliedKind
	}
	if head.APIVersion != "v1" {
		head.Kind = head.APIVersion + " " + head.Kind
	}
	switch head.Kind {
	case "List", "PodList":
		for i, item := range head.Items {
			if err := p.object(locate(node, fmt.Sprintf("items[%d]", i)), item, strings.TrimSuffix(head.Kind, "List")); err != nil {
				return err
			}
		}
		return nil
	case "Pod":
		return add(p, node, text, &p.Pods, func(pod *v1.Pod) field.ErrorList {
			defaultPod(pod)
			return validatePod(pod, p.use)
		})
	case "ConfigMap", "Secret":
		if p.use == InCluster {
			p.warn(node, "a %s is passed over on a node of a cluster; apply it with kubectl", head.Kind)
			return nil
		}
		if head.Kind == "Secret" {
			return add(p, node, text, &p.Secrets, completeSecret)
		}
		return add(p, node, text, &p.ConfigMaps, completeConfigMap)
	}
	return p.at(locate(node, "kind"), "kind: %q cannot run on a node; use apiVersion v1 with Pod, PodList, List, ConfigMap or Secret",
		strings.TrimSpace(head.Kind))
}

func (p *parser) warn(node *yamlv3.Node, format string, args ...any) {
	if len(p.Warnings) < maxComplaints {
		p.Warnings = append(p.Warnings, p.at(node, format, args...).Error())
	}
}

// maxComplaints bounds the errors, and the warnings, of one manifest.
const maxComplaints = 20

// add decodes, completes and validates one object.
func add[T any](p *parser, node *yamlv3.Node, text []byte, list *[]*T, complete func(*T) field.ErrorList) error {
	object := new(T)
	unknown, err := strictjson.UnmarshalStrict(text, object, strictjson.DisallowUnknownFields)
	if mismatch, is := errors.AsType[*json.UnmarshalTypeError](err); is {
		kind, _, _ := strings.Cut(mismatch.Value, " ") // The rest is the value.
		return p.at(locate(node, mismatch.Field), "%s: is a %s, but must be of type %s; text that looks like a number or a bool needs quotes",
			mismatch.Field, kind, mismatch.Type)
	} else if err != nil {
		return p.at(node, "%v", err)
	}
	for _, err := range unknown {
		if stray, is := errors.AsType[strictjson.FieldError](err); is {
			p.warn(locate(node, stray.FieldPath()), "%s: unknown field, passed over; check its spelling and indentation", stray.FieldPath())
		}
	}
	var problems []error
	for _, invalid := range complete(object) {
		if len(problems) < maxComplaints {
			problems = append(problems, p.at(locate(node, invalid.Field), "%v", invalid))
		}
	}
	*list = append(*list, object)
	return errors.Join(problems...)
}
