"""What the workers in test_frameworks.py run. Each job leaves a line in a file."""


def note(path, number, delivery="first"):
    with open(path, "a") as file:
        file.write(f"{number} {delivery}\n")
