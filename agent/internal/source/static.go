// Package source tells the agent what the outside wants of it: the pods of the
// API server, a manifest folder or a URL, and the Services that they are linked to.
//
// A manifest that stops parsing, or cannot be read, stands for what it last
// held. That text is recorded, so a restart of the agent changes nothing.
package source

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync/atomic"

	v1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"deckhand/agent/internal/manifest"
	"deckhand/agent/internal/podstate"
	"deckhand/internal/record"
)

// RecordVersion is the format of the record of last good manifests.
const RecordVersion = 1

// A Pod is a static pod.
type Pod struct {
	*v1.Pod
	Origin podstate.Origin
}

// A Report is all that one source holds.
type Report struct {
	Source     podstate.Source
	Pods       []Pod
	ConfigMaps []*v1.ConfigMap
	Secrets    []*v1.Secret
	// Unknown names the manifests that are bad and have never been seen good.
	// A running pod that came from one of them must be left alone.
	Unknown []string
}

// Static turns the manifests of one source into reports. Its fields are set
// once, before it runs.
type Static struct {
	Node string
	Use  manifest.Use
	// Record holds the last good text of each manifest, by name.
	Record record.File[map[string][]byte]
	Report func(Report)

	source   podstate.Source
	good     map[string]*goodManifest
	texts    map[string]text // as last read
	problems atomic.Pointer[[]string]
}

type goodManifest struct {
	*manifest.Manifest
	data []byte
	pods []Pod
}

// A text is a manifest's content, or why it has none.
type text struct {
	data []byte
	err  error
}

func (t text) equal(other text) bool {
	return bytes.Equal(t.data, other.data) && fmt.Sprint(t.err) == fmt.Sprint(other.err)
}

// Problems says what is wrong with the source's manifests now.
func (s *Static) Problems() []string {
	if problems := s.problems.Load(); problems != nil {
		return *problems
	}
	return nil
}

func (s *Static) load(ctx context.Context, source podstate.Source) {
	s.source, s.good = source, map[string]*goodManifest{}
	stored, _, err := s.Record.Load()
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		klog.FromContext(ctx).Error(err, "Cannot use the record of last good manifests")
	}
	for name, data := range stored {
		if parsed, err := s.parse(name, data); err == nil {
			s.good[name] = parsed
		}
	}
}

func (s *Static) parse(name string, data []byte) (*goodManifest, error) {
	parsed, err := manifest.Parse(name, data, s.Use)
	if err != nil {
		return nil, err
	}
	good := &goodManifest{Manifest: parsed, data: data}
	for _, given := range parsed.Pods {
		pod, hash, err := manifest.Bind(given, s.Node, s.source)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
		good.pods = append(good.pods, Pod{pod, podstate.Origin{Source: s.source, File: name, Hash: hash}})
	}
	parsed.Pods = nil
	return good, nil
}

// apply takes the source's whole content, and reports it if it is news.
func (s *Static) apply(ctx context.Context, texts map[string]text) {
	if s.texts != nil && maps.EqualFunc(texts, s.texts, text.equal) {
		return
	}
	logger, report, before := klog.FromContext(ctx), Report{Source: s.source}, maps.Clone(s.good)
	var problems []string
	maps.DeleteFunc(s.good, func(name string, _ *goodManifest) bool { _, exists := texts[name]; return !exists })
	owners := map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(texts)) {
		if err := s.update(ctx, name, texts[name]); err != nil {
			problems = append(problems, err.Error())
		}
		if good := s.good[name]; good != nil {
			problems = append(problems, report.add(name, good, owners)...)
		} else {
			report.Unknown = append(report.Unknown, name)
		}
	}
	for _, problem := range problems {
		if !slices.Contains(s.Problems(), problem) {
			logger.Error(errors.New(problem), "Bad manifest; what it last held, if anything, keeps running")
		}
	}
	s.texts = texts
	s.problems.Store(&problems)
	if !maps.Equal(before, s.good) {
		stored := map[string][]byte{}
		for name, good := range s.good {
			stored[name] = good.data
		}
		if err := s.Record.Save(stored); err != nil {
			logger.Error(err, "Cannot record the last good manifests")
		}
	}
	s.Report(report)
}

func (s *Static) update(ctx context.Context, name string, now text) error {
	if last := s.good[name]; now.err != nil || last != nil && bytes.Equal(last.data, now.data) {
		return now.err
	}
	parsed, err := s.parse(name, now.data)
	if err != nil {
		return err
	}
	for _, warning := range parsed.Warnings {
		klog.FromContext(ctx).Info("Warning about a manifest", "warning", warning)
	}
	s.good[name] = parsed
	return nil
}

// add adds a manifest's objects, but none that an earlier manifest has defined.
func (r *Report) add(name string, good *goodManifest, owners map[string]string) (problems []string) {
	first := func(identities ...string) bool {
		for _, identity := range identities {
			if owner, taken := owners[identity]; taken {
				problems = append(problems, fmt.Sprintf("%s: %s is already defined in %s, which counts; rename or remove one", name, identity, owner))
				return false
			}
			owners[identity] = name
		}
		return true
	}
	for _, pod := range good.pods {
		if first("pod "+pod.Namespace+"/"+pod.Name, "uid "+string(pod.UID)) {
			r.Pods = append(r.Pods, pod)
		}
	}
	for _, configMap := range good.ConfigMaps {
		if first("ConfigMap " + configMap.Namespace + "/" + configMap.Name) {
			r.ConfigMaps = append(r.ConfigMaps, configMap)
		}
	}
	for _, secret := range good.Secrets {
		if first("Secret " + secret.Namespace + "/" + secret.Name) {
			r.Secrets = append(r.Secrets, secret)
		}
	}
	return problems
}
