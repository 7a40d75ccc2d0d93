// Package manifest parses pod manifests, and gives their objects the defaults and
// the validation that the API server would. [Bind] then makes a pod a static pod
// of one node. The kubelet does this in package config, with the API server's own code.
package manifest

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"deckhand/internal/document"
)

const (
	// maxErrors bounds the errors, and the warnings, of one manifest.
	maxErrors = 20
	maxPods   = 1000
)

// A Manifest is the objects of one file.
type Manifest struct {
	Pods       []Pod
	ConfigMaps []*v1.ConfigMap
	Secrets    []*v1.Secret
	// These are read only for a node with no cluster. A Service has no address or node
	// port that its manifest does not give.
	Workloads []*Workload
	Services  []*v1.Service
	Claims    []*v1.PersistentVolumeClaim
	// Partial means that an accepted text has an object of those kinds that is not valid now, and is left out.
	Partial bool
	// Warnings name what was skipped and may be missed, such as a NetworkPolicy.
	Warnings []string
	// Notes name what was skipped and means nothing here, such as a Namespace.
	Notes []string
}

// A Pod is a pod of a manifest, with its defaults.
type Pod struct {
	*v1.Pod
	// hashed is the form of the pod that its hash is computed from. It is kept
	// apart, so that how a manifest is interpreted can be corrected without changing
	// the hash, which would restart the pod.
	hashed *v1.Pod
}

// A Use is what a manifest is for, which decides what it may hold and refer to.
type Use int

// The uses.
const (
	InCluster  Use = iota // static pods that refer to nothing
	Standalone            // static pods and workloads, with the objects that they name
	ForAPI                // pods that an API server would hold
)

// Read reads a manifest's text, and refuses one that is too large.
func Read(name string, r io.Reader) ([]byte, error) { return document.Read(name, r, document.MaxSize) }

// Parse reads YAML or JSON documents: Pods, lists of them and, for a node with
// no cluster, workloads, Services, claims, ConfigMaps and Secrets. One bad object
// fails the whole manifest.
// Errors begin with NAME:LINE, and never quote a Secret's data.
func Parse(name string, data []byte, use Use) (*Manifest, error) {
	return (&parser{use: use}).parse(name, data)
}

// ParseAccepted is [Parse] for a text that an agent has already accepted. It does
// not validate, so a stricter release goes on running what an earlier one started.
func ParseAccepted(name string, data []byte, use Use) (*Manifest, error) {
	return (&parser{use: use, accepted: true}).parse(name, data)
}

type parser struct {
	Manifest
	use      Use
	accepted bool
	// unsupported is the first object of a kind that cannot run on a node.
	unsupported error
	// passedOver counts the objects of known kinds that do nothing with no cluster.
	passedOver int
}

func (p *parser) parse(name string, data []byte) (*Manifest, error) {
	roots, err := document.Parse(name, data)
	if errors.Is(err, document.ErrEmpty) {
		return nil, fmt.Errorf("%w; remove it, or leave a comment in it, to stop its pods", err)
	} else if err != nil {
		return nil, err
	}
	for _, root := range roots {
		if err := p.object(root, ""); err != nil {
			return nil, errors.Join(err, composeHabits(root))
		}
	}
	if p.unsupported != nil && len(p.Pods)+len(p.ConfigMaps)+len(p.Secrets)+len(p.Workloads)+len(p.Services)+len(p.Claims)+p.passedOver == 0 {
		return nil, p.unsupported // It is not a manifest at all, so it stops no pod.
	}
	return &p.Manifest, nil
}

func (p *parser) object(node document.Node, impliedKind string) error {
	if !node.IsMapping() {
		return node.Errorf("expected an object with apiVersion and kind")
	}
	version := node.TextAt("apiVersion")
	kind := node.TextAt("kind")
	if kind == "" && impliedKind != "" {
		version, kind = "v1", impliedKind
	}
	if p.use == Standalone {
		if known, err := p.standaloneKind(node, version, kind); known {
			return err
		}
	}
	if version != "v1" {
		return p.otherKind(node, version, kind)
	}
	switch kind {
	case "List", "PodList":
		return p.list(node, strings.TrimSuffix(kind, "List"))
	case "Pod":
		return p.pod(node)
	case "ConfigMap", "Secret":
		if p.use == InCluster {
			p.warn(node.Errorf("a %s is skipped on a node of a cluster; apply it with kubectl", kind))
			return nil
		}
		if kind == "Secret" {
			secret, err := decode(p, node, (*validator).secret)
			p.Secrets = append(p.Secrets, secret)
			return err
		}
		configMap, err := decode(p, node, (*validator).configMap)
		p.ConfigMaps = append(p.ConfigMaps, configMap)
		return err
	}
	return p.otherKind(node, version, kind)
}

func (p *parser) list(node document.Node, impliedKind string) error {
	list, given := node.Find("items")
	items, isList := list.Items()
	if (!given || !isList) && !p.accepted { // Taking it for empty would stop its pods.
		return list.Errorf("items: must be a list; write items: [] for none")
	}
	for _, item := range items {
		if err := p.object(item, impliedKind); err != nil {
			return err
		}
	}
	return nil
}

// otherKind skips an object that is not for a node, such as the Service in an
// exported file. It refuses one that looks like a mistyped object of a kind that
// runs, since skipping that would remove it.
func (p *parser) otherKind(node document.Node, version, kind string) error {
	at, _ := node.Find("kind")
	problem := at.Errorf("kind: %q of apiVersion %q cannot run on a node; use apiVersion v1 with Pod, PodList, List, ConfigMap or Secret", kind, version)
	if p.use == Standalone {
		problem = at.Errorf("kind: %q of apiVersion %q cannot run on a node; use Pod, Deployment, StatefulSet, DaemonSet, Job, CronJob, Service, PersistentVolumeClaim, ConfigMap, Secret or List", kind, version)
		if want := apiVersionOf(kind); want != "" {
			problem = at.Errorf("kind: %s of apiVersion %q cannot run on a node; write apiVersion: %s, or remove it", kind, version, want)
		}
		if _, has := node.Find("services"); has && kind == "" {
			problem = node.Errorf("this is a Compose file; write a Deployment and a Service for each of its services (see docs/guides/from-compose.md)")
		}
	}
	mistyped := slices.ContainsFunc([]string{"Pod", "PodList", "List", "ConfigMap", "Secret"}, func(known string) bool { return strings.EqualFold(kind, known) })
	telling := []string{"spec.containers", "items", "data", "stringData", "binaryData"}
	if p.use == Standalone && !p.accepted {
		telling = append(telling, "spec.template.spec.containers", "spec.jobTemplate")
		if !strings.Contains(version, "/") { // Custom resources have these fields too.
			telling = append(telling, "spec.ports", "spec.accessModes")
		}
	}
	for _, path := range telling {
		_, has := node.Find(path)
		mistyped = mistyped || has
	}
	if mistyped {
		return problem
	}
	if p.unsupported == nil {
		p.unsupported = problem
	}
	if kind == "" {
		p.warn(at.Errorf("a document with no kind is skipped; if it belongs to the one above, remove the --- between them"))
	} else {
		p.warn(at.Errorf("kind: %q cannot run on a node, and is skipped", kind))
	}
	return nil
}

func (p *parser) pod(node document.Node) error {
	if len(p.Pods) == maxPods {
		return node.Errorf("more than %d pods; split the file", maxPods)
	}
	pod, err := decode(p, node, func(v *validator, pod *v1.Pod) {
		defaultPod(pod)
		trimCapabilityPrefixes(pod)
		v.pod(pod)
	})
	if err != nil {
		return err
	}
	hashed := &v1.Pod{}
	_, err = document.Decode(node.Refolded(), hashed)
	defaultPod(hashed)
	p.Pods = append(p.Pods, Pod{pod, hashed})
	return err
}

func (p *parser) warn(warning error) {
	if len(p.Warnings) < maxErrors {
		p.Warnings = append(p.Warnings, warning.Error())
	}
}

// decode decodes one object, and calls complete to default and validate it.
func decode[T any](p *parser, node document.Node, complete func(*validator, *T)) (*T, error) {
	object := new(T)
	ignored, err := document.Decode(node, object)
	if err != nil {
		return nil, err
	}
	v := &validator{use: p.use}
	if pod, is := any(object).(*v1.Pod); is {
		v.volumeKinds(pod, node, ignored) // Before a volume with no source becomes an emptyDir.
	}
	v.blankTemplateVolumes(node)
	complete(v, object)
	if p.accepted {
		return object, nil
	}
	for _, path := range v.overridden[:min(len(v.overridden), maxErrors)] {
		at, _ := node.Find(path.String())
		p.warn(at.Errorf("%s: is not used, since stringData has the same key", path))
	}
	located := func(problems field.ErrorList) (all []error) {
		for _, problem := range problems {
			at, _ := node.Find(problem.Field)
			all = append(all, at.Errorf("%v", problem))
		}
		return all
	}
	var skipped []error
	for _, key := range ignored[:min(len(ignored), maxErrors)] {
		skipped = append(skipped, key.Problem())
	}
	skipped = append(skipped, located(v.ineffective)...)
	problems := located(v.problems)
	if p.use != InCluster || len(problems) > 0 {
		problems = append(skipped, problems...)
		return object, errors.Join(problems[:min(len(problems), maxErrors)]...)
	}
	// In a cluster these are only warnings: kubeadm and other installers write fields
	// of later releases, and the control plane must start.
	for _, warning := range skipped {
		p.warn(warning)
	}
	return object, nil
}
