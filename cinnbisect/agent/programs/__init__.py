"""Hooks at the places where Paddle hands a program to the compiler."""
