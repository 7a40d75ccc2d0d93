// Package readonce gives a reader one version of each object, so that a user and its password belong together.
package readonce

import "sync"

// Wrap returns a get that keeps each of its answers. It is for use by one goroutine.
func Wrap[T any](get func(name string) (*T, error)) func(name string) (*T, error) {
	reads := map[string]func() (*T, error){}
	return func(name string) (*T, error) {
		if reads[name] == nil {
			reads[name] = sync.OnceValues(func() (*T, error) { return get(name) })
		}
		return reads[name]()
	}
}
