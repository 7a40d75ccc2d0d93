package crispec

import (
	"errors"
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
	"deckhand/internal/readonce"
)

// EnvSources are where a container's variables come from. For an absent object, Secret
// and ConfigMap return an error that matches apierrors.IsNotFound. For an absent file,
// File returns no content.
type EnvSources struct {
	Pod         *v1.Pod // with its addresses in its status
	Allocatable v1.ResourceList
	Services    []*v1.Service // those that the pod is linked to; a later one overrides an earlier
	Secret      func(name string) (*v1.Secret, error)
	ConfigMap   func(name string) (*v1.ConfigMap, error)
	File        func(volume, path string) ([]byte, error)
}

// maxEnvFileBytes bounds all the files that one container's variables come from.
const maxEnvFileBytes = 16 << 20

var errTooLarge = fmt.Errorf("the container's variables and arguments pass %d MiB, which no process can be given; mount large values as files",
	expand.MaxProcessBytes>>20)

// Env is a container's variables, in the order in which they were first set.
type Env struct {
	// FromDevices are the variables that device plugins set. The container's own override them.
	FromDevices map[string]string

	list   []*cri.KeyValue
	byName map[string]*cri.KeyValue
	bytes  int // the size of all that was ever set, so that the limit bounds the work too
}

// Lookup returns a variable's value.
func (e *Env) Lookup(name string) (string, bool) {
	if variable, set := e.byName[name]; set {
		return string(variable.GetValue()), true
	}
	value, set := e.FromDevices[name]
	return value, set
}

// set stores nothing once the variables are too large, and reports whether they fit.
func (e *Env) set(name, value string) (fits bool) {
	const overhead = 10 // The kernel also counts "=", a NUL and a pointer.
	e.bytes += len(name) + len(value) + overhead
	if e.bytes > expand.MaxProcessBytes {
		return false
	}
	if e.byName[name] == nil {
		e.byName[name] = &cri.KeyValue{Key: name}
		e.list = append(e.list, e.byName[name])
	}
	e.byName[name].Value = []byte(value)
	return true
}

// A resolver makes the variables of one container.
type resolver struct {
	EnvSources
	*Env
	files     map[[2]string]map[string]string // the variables in each file, by volume and path
	fileBytes int
}

// Resolve returns a container's variables. env overrides envFrom, which overrides the
// links to Services. Its errors name what is missing, and never hold a value.
func (s EnvSources) Resolve(c *v1.Container) (*Env, error) {
	s.Secret, s.ConfigMap = readonce.Wrap(s.Secret), readonce.Wrap(s.ConfigMap)
	r := &resolver{EnvSources: s, Env: &Env{byName: map[string]*cri.KeyValue{}}, files: map[[2]string]map[string]string{}}
	for _, service := range s.Services {
		r.setServiceLinks(service)
	}
	if r.bytes > expand.MaxProcessBytes {
		return nil, fmt.Errorf("the links to %d Services pass %d MiB; set enableServiceLinks to false", len(s.Services), expand.MaxProcessBytes>>20)
	}
	for _, from := range c.EnvFrom {
		if err := r.setFrom(from); err != nil {
			return nil, err
		}
	}
	for _, variable := range c.Env {
		value, found, err := r.valueOf(c, variable)
		if errors.Is(err, expand.ErrTooLong) {
			err = errTooLarge
		} else if err == nil && found {
			fits := r.set(variable.Name, value)
			if !fits {
				err = errTooLarge
			}
		}
		if err != nil {
			return nil, fmt.Errorf("variable %s: %w", variable.Name, err)
		}
	}
	for _, variable := range r.list {
		if slices.Contains(variable.GetValue(), 0) { // The runtime's own refusal would print the value.
			return nil, fmt.Errorf("variable %s holds a NUL byte, which no environment can; mount it as a file instead", variable.GetKey())
		}
	}
	return r.Env, nil
}

func (r *resolver) setFrom(from v1.EnvFromSource) error {
	if ref := from.ConfigMapRef; ref != nil {
		configMap, err := r.ConfigMap(ref.Name)
		if err != nil {
			return unlessOptional(err, ref.Optional)
		}
		return setAll(r.Env, from.Prefix, configMap.Data)
	}
	if ref := from.SecretRef; ref != nil {
		secret, err := r.Secret(ref.Name)
		if err != nil {
			return unlessOptional(err, ref.Optional)
		}
		return setAll(r.Env, from.Prefix, secret.Data)
	}
	return nil
}

func setAll[Value string | []byte](env *Env, prefix string, data map[string]Value) error {
	for _, key := range slices.Sorted(maps.Keys(data)) {
		fits := env.set(prefix+key, string(data[key]))
		if !fits {
			return fmt.Errorf("envFrom: %w", errTooLarge)
		}
	}
	return nil
}

func (r *resolver) valueOf(c *v1.Container, variable v1.EnvVar) (value string, found bool, err error) {
	switch from := variable.ValueFrom; {
	case variable.Value != "" || from == nil:
		value, err = expand.Within(variable.Value, expand.MaxProcessBytes-r.bytes, r.Lookup)
	case from.FieldRef != nil:
		value, err = downward.Field(r.Pod, from.FieldRef.FieldPath)
	case from.ResourceFieldRef != nil:
		value, err = downward.Resource(r.Pod, c.Name, from.ResourceFieldRef, r.Allocatable)
	case from.ConfigMapKeyRef != nil:
		ref := from.ConfigMapKeyRef
		configMap, err := r.ConfigMap(ref.Name)
		if err != nil {
			return "", false, unlessOptional(err, ref.Optional)
		}
		return valueAt(configMap.Data, ref.Key, ref.Optional, "ConfigMap "+r.Pod.Namespace+"/"+ref.Name)
	case from.SecretKeyRef != nil:
		ref := from.SecretKeyRef
		secret, err := r.Secret(ref.Name)
		if err != nil {
			return "", false, unlessOptional(err, ref.Optional)
		}
		return valueAt(secret.Data, ref.Key, ref.Optional, "Secret "+r.Pod.Namespace+"/"+ref.Name)
	case from.FileKeyRef != nil:
		ref := from.FileKeyRef
		where := fmt.Sprintf("file %q of volume %q", ref.Path, ref.VolumeName)
		data, err := r.fileData(ref)
		if err != nil {
			return "", false, fmt.Errorf("%s: %w", where, err)
		}
		return valueAt(data, ref.Key, ref.Optional, where)
	}
	return value, true, err
}

func valueAt[Value string | []byte](data map[string]Value, key string, optional *bool, where string) (string, bool, error) {
	value, found := data[key]
	if !found && !ptr.Deref(optional, false) {
		return "", false, fmt.Errorf("couldn't find key %s in %s", key, where)
	}
	return string(value), found, nil
}

func unlessOptional(err error, optional *bool) error {
	if apierrors.IsNotFound(err) && ptr.Deref(optional, false) {
		return nil
	}
	return err
}

// fileData reads each file once.
func (r *resolver) fileData(ref *v1.FileKeySelector) (map[string]string, error) {
	name := [2]string{ref.VolumeName, ref.Path}
	if data, read := r.files[name]; read {
		return data, nil
	}
	content, err := r.File(ref.VolumeName, ref.Path)
	if err != nil {
		return nil, err
	}
	r.fileBytes += len(content)
	if r.fileBytes > maxEnvFileBytes {
		return nil, fmt.Errorf("the files of the container's variables pass %d MiB; use fewer or smaller ones", maxEnvFileBytes>>20)
	}
	r.files[name], err = parseEnvFile(content)
	return r.files[name], err
}

// parseEnvFile reads lines of NAME=value or NAME='value', where a quoted value may span
// lines. If a name is repeated, its first value is used.
func parseEnvFile(content []byte) (map[string]string, error) {
	data := map[string]string{}
	lines := strings.Split(strings.ReplaceAll(strings.TrimPrefix(string(content), "\ufeff"), "\r\n", "\n"), "\n")
	for i := 0; i < len(lines); i++ {
		line := strings.TrimLeft(lines[i], " \t")
		first := i + 1
		if line == "" || line[0] == '#' {
			continue
		}
		name, value, assigns := strings.Cut(line, "=")
		if !assigns {
			return nil, fmt.Errorf("line %d is not of the form NAME='value'", first)
		}
		if quoted, is := strings.CutPrefix(value, "'"); is {
			parts := []string{quoted}
			for !strings.Contains(parts[len(parts)-1], "'") {
				i++
				if i == len(lines) {
					return nil, fmt.Errorf("the quote on line %d is never closed", first)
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

// setServiceLinks sets a Service's variables, in the form that Docker's links had.
func (e *Env) setServiceLinks(service *v1.Service) {
	variableName := func(name string) string { return strings.ToUpper(strings.ReplaceAll(name, "-", "_")) }
	prefix := variableName(service.Name)
	ip := service.Spec.ClusterIP
	e.set(prefix+"_SERVICE_HOST", ip)
	for i, port := range service.Spec.Ports {
		number := strconv.Itoa(int(port.Port))
		protocol := strings.ToLower(string(port.Protocol))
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
