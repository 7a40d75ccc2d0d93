package crispec

import (
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"

	"deckhand/internal/downward"
	"deckhand/internal/expand"
)

// EnvSources are where a container's variables come from. An absent object or
// file is an error that matches apierrors.IsNotFound or gives nil content.
type EnvSources struct {
	Pod         *v1.Pod // with its addresses in its status
	Allocatable v1.ResourceList
	Services    []*v1.Service // those that the pod is linked to, weakest first
	Secret      func(name string) (*v1.Secret, error)
	ConfigMap   func(name string) (*v1.ConfigMap, error)
	File        func(volume, path string) ([]byte, error)
}

// Env is a container's variables, in the order in which they were first set.
type Env struct {
	list   []*cri.KeyValue
	byName map[string]*cri.KeyValue
}

// Lookup returns a variable's value.
func (e *Env) Lookup(name string) (string, bool) {
	variable, set := e.byName[name]
	return string(variable.GetValue()), set
}

func (e *Env) set(name, value string) {
	if e.byName[name] == nil {
		e.byName[name] = &cri.KeyValue{Key: name}
		e.list = append(e.list, e.byName[name])
	}
	e.byName[name].Value = []byte(value)
}

// Resolve returns a container's variables: env beats envFrom, which beats the
// links to Services. Its errors name what is missing, never a value.
func (s EnvSources) Resolve(c *v1.Container) (*Env, error) {
	env := &Env{byName: map[string]*cri.KeyValue{}}
	for _, service := range s.Services {
		env.link(service)
	}
	for _, from := range c.EnvFrom {
		var data map[string]string
		var err error
		if ref := from.ConfigMapRef; ref != nil {
			data, err = s.configMapData(ref.Name, ref.Optional)
		} else if ref := from.SecretRef; ref != nil {
			data, err = s.secretData(ref.Name, ref.Optional)
		}
		if err != nil {
			return nil, err
		}
		for _, key := range slices.Sorted(maps.Keys(data)) {
			env.set(from.Prefix+key, data[key])
		}
	}
	for _, variable := range c.Env {
		if variable.Value != "" || variable.ValueFrom == nil {
			env.set(variable.Name, expand.String(variable.Value, env.Lookup))
			continue
		}
		value, found, err := s.valueFrom(c, variable.ValueFrom)
		if err != nil {
			return nil, fmt.Errorf("variable %s: %w", variable.Name, err)
		}
		if found {
			env.set(variable.Name, value)
		}
	}
	for _, variable := range env.list {
		if slices.Contains(variable.GetValue(), 0) { // The runtime's own refusal would print the value.
			return nil, fmt.Errorf("variable %s holds a NUL byte, which no environment can; mount it as a file instead", variable.GetKey())
		}
	}
	return env, nil
}

func (s EnvSources) valueFrom(c *v1.Container, from *v1.EnvVarSource) (value string, found bool, err error) {
	var data map[string]string
	var key, where string
	var optional *bool
	switch {
	case from.FieldRef != nil:
		value, err = downward.Field(s.Pod, from.FieldRef.FieldPath)
		return value, true, err
	case from.ResourceFieldRef != nil:
		value, err = downward.Resource(s.Pod, c.Name, from.ResourceFieldRef, s.Allocatable)
		return value, true, err
	case from.ConfigMapKeyRef != nil:
		ref := from.ConfigMapKeyRef
		key, optional, where = ref.Key, ref.Optional, "ConfigMap "+s.Pod.Namespace+"/"+ref.Name
		data, err = s.configMapData(ref.Name, optional)
	case from.SecretKeyRef != nil:
		ref := from.SecretKeyRef
		key, optional, where = ref.Key, ref.Optional, "Secret "+s.Pod.Namespace+"/"+ref.Name
		data, err = s.secretData(ref.Name, optional)
	case from.FileKeyRef != nil:
		ref := from.FileKeyRef
		key, optional, where = ref.Key, ref.Optional, fmt.Sprintf("file %q of volume %q", ref.Path, ref.VolumeName)
		data, err = s.fileData(ref, where)
	default:
		return "", true, nil
	}
	if value, found = data[key]; err == nil && !found && !ptr.Deref(optional, false) {
		err = fmt.Errorf("couldn't find key %s in %s", key, where)
	}
	return value, found, err
}

func (s EnvSources) configMapData(name string, optional *bool) (map[string]string, error) {
	configMap, err := s.ConfigMap(name)
	if err != nil {
		return nil, unlessOptional(err, optional)
	}
	return configMap.Data, nil
}

func (s EnvSources) secretData(name string, optional *bool) (map[string]string, error) {
	secret, err := s.Secret(name)
	if err != nil {
		return nil, unlessOptional(err, optional)
	}
	data := map[string]string{}
	for key, value := range secret.Data {
		data[key] = string(value)
	}
	return data, nil
}

func unlessOptional(err error, optional *bool) error {
	if apierrors.IsNotFound(err) && ptr.Deref(optional, false) {
		return nil
	}
	return err
}

// fileData reads lines of NAME=value or NAME='value', where a quoted value may
// span lines. The first of a name counts.
func (s EnvSources) fileData(ref *v1.FileKeySelector, where string) (map[string]string, error) {
	content, err := s.File(ref.VolumeName, ref.Path)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", where, err)
	}
	data := map[string]string{}
	lines := strings.Split(strings.ReplaceAll(strings.TrimPrefix(string(content), "\ufeff"), "\r\n", "\n"), "\n")
	for i := 0; i < len(lines); i++ {
		line, first := strings.TrimLeft(lines[i], " \t"), i+1
		if line == "" || line[0] == '#' {
			continue
		}
		name, value, assigns := strings.Cut(line, "=")
		if !assigns {
			return nil, fmt.Errorf("%s: line %d is not of the form NAME='value'", where, first)
		}
		if quoted, is := strings.CutPrefix(value, "'"); is {
			parts := []string{quoted}
			for !strings.Contains(parts[len(parts)-1], "'") {
				if i++; i == len(lines) {
					return nil, fmt.Errorf("%s: the quote on line %d is never closed", where, first)
				}
				parts = append(parts, lines[i])
			}
			value, _, _ = strings.Cut(strings.Join(parts, "\n"), "'")
		}
		name = strings.TrimSpace(name)
		if _, set := data[name]; !set {
			data[name] = value
		}
	}
	return data, nil
}

// link sets a Service's variables, in the form that Docker's links had.
func (e *Env) link(service *v1.Service) {
	variableName := func(name string) string { return strings.ToUpper(strings.ReplaceAll(name, "-", "_")) }
	prefix, ip := variableName(service.Name), service.Spec.ClusterIP
	e.set(prefix+"_SERVICE_HOST", ip)
	for i, port := range service.Spec.Ports {
		number, protocol := strconv.Itoa(int(port.Port)), strings.ToLower(string(port.Protocol))
		url := protocol + "://" + net.JoinHostPort(ip, number)
		if i == 0 {
			e.set(prefix+"_SERVICE_PORT", number)
			e.set(prefix+"_PORT", url)
		}
		if port.Name != "" {
			e.set(prefix+"_SERVICE_PORT_"+variableName(port.Name), number)
		}
		name := prefix + "_PORT_" + number + "_" + string(port.Protocol)
		e.set(name, url)
		e.set(name+"_PROTO", protocol)
		e.set(name+"_PORT", number)
		e.set(name+"_ADDR", ip)
	}
}
